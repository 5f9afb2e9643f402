"""The `gramway login` and `logout` commands, for the login of an SSH site."""

from argparse import Namespace

from clients.ssh.site import SshSite, known_addresses, ssh_site
from clients.transport.https_client import HttpsClient
from clients.transport.user import User
from gram.contacts import ServiceContact, is_ssh
from gram.errors import Code, GramError
from gramway._cli.flags import flag
from gramway._cli.lookup import required_site
from gramway._cli.reporting import client_command


@client_command("ssh://hpc", flag("[SITE]", "the SSH site (default: your default site)"))
def login(args: Namespace) -> None:
    contact = required_site(args)
    site = _ssh_site(contact)
    site.log_in()
    cluster = site.cluster(asks_again=True)
    HttpsClient(User.from_environment(), contact).call("GET", "")  # Waiting jobs now go on.
    print(f"Logged in to {site.address} as {cluster['user']}.")


@client_command("ssh://hpc", flag("[SITE]", "the SSH site (default: all of them)"))
def logout(args: Namespace) -> None:
    for site in [_ssh_site(required_site(args))] if args.site else map(ssh_site, known_addresses()):
        site.log_out()


def _ssh_site(contact: ServiceContact) -> SshSite:
    if not is_ssh(contact.host):
        message = f"{contact} is not an ssh:// site; for a grid site, use grid-proxy-init"
        raise GramError(Code.BAD_SERVICE_CONTACT, message)
    return ssh_site(contact.host)
