"""The commands that log in to a site and out of it, and that show who the user is there."""

import sys
from argparse import Namespace
from dataclasses import replace

from clients.ssh.site import known_addresses, ssh_site
from clients.terminal.command import print_error
from clients.tokens import oauth
from clients.tokens.logins import LoginFile, SavedLogin, Session
from clients.tokens.site_token import SiteToken
from clients.transport.https_client import HttpsClient, issuers_of
from clients.transport.user import User
from gram.contacts import ServiceContact, host_and_port, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json
from gramway._cli.flags import JSON, flag
from gramway._cli.lookup import required_site
from gramway._cli.reporting import client_command, print_json, warn
from gsi import tokens
from gsi.issuers import Document, IssuerError
from rsl.errors import printable, quoted

_SITE = flag("[SITE]", "the site's contact, name or ssh:// address (default: your default site)")


@client_command(
    "gateway.example.org",
    _SITE,
    flag("--issuer NAME", "the issuer to log in with, if the site has several", default=""),
)
def login(args: Namespace) -> None:
    contact = required_site(args)
    if is_ssh(contact.host):
        site = ssh_site(contact.host)
        site.log_in()
        name = site.cluster(asks_again=True)["user"]
        HttpsClient(User.from_environment(), contact).call("GET", "")  # Waiting jobs now go on.
        print(f"Logged in to {site.address} as {name}.")
        return
    file = _login_file(contact)
    session = _new_session(contact, _chosen_issuer(contact, args.issuer.strip().lower()))
    with file.locked():
        old = file.read()
        file.write(replace(old, session=session))
    user = User.from_environment().at(contact.host, contact.port)
    if not user.token:
        warn("your proxy is still used at this site, since GRAMWAY_LOGIN or your settings say so")
        return
    try:
        identity = HttpsClient(user, contact).call("GET", "")["identity"]
    except GramError as error:
        problem = f"you are logged in until gramway logout {file.address}, but {error}"
        raise GramError(error.code, problem) from None
    print(printable(f"Logged in to {file.address} as {identity}."))


def _chosen_issuer(contact: ServiceContact, name: str) -> Json:
    issuers = issuers_of(User.from_environment(), contact)
    if not issuers:
        raise GramError(Code.NOT_AUTHORIZED, "the site takes no tokens; run grid-proxy-init")
    choices = {issuer["name"]: issuer for issuer in issuers if issuer["client_id"]}
    if not choices:
        hint = f"get a token from {' or '.join(issuer['url'] for issuer in issuers)}"
        message = f"the site names no client_id to log in with; {hint}, and set BEARER_TOKEN_FILE"
        raise GramError(Code.NOT_AUTHORIZED, printable(message))
    if name in choices or (not name and len(choices) == 1):
        return choices.get(name) or next(iter(choices.values()))
    problem = f"no issuer {quoted(name)} to log in with" if name else "several issuers"
    listed = " or ".join(f"{other} ({issuer['url']})" for other, issuer in choices.items())
    raise GramError(
        Code.NOT_AUTHORIZED, printable(f"the site has {problem}; add --issuer {listed}")
    )


def _new_session(contact: ServiceContact, issuer: Json) -> Session:
    """Run the device flow, for the site's address or else an audience that the user has allowed."""
    saved = _login_file(contact).read()
    wanted = [*tokens.audiences_of(contact.host, contact.port), *saved.allowed_audiences]
    audience = next(
        (name for name in wanted if name in issuer["audiences"]), issuer["audiences"][0]
    )
    subject = "the token that the site asks for"
    SiteToken(contact.host, contact.port).check_audiences([audience], saved, subject)
    print_error(printable(f"The site uses the issuer {issuer['url']}."))
    try:
        return oauth.device_login(
            issuer["url"], issuer["client_id"], audience, issuer["scopes"], _show_code
        )
    except IssuerError as error:
        raise GramError(Code.NOT_AUTHORIZED, f"the login failed: {error}") from None


def _show_code(offer: Document) -> None:
    address = offer.get("verification_uri") or offer.get("verification_url")
    print(printable(f"Open {address} in a browser, and enter the code {offer.get('user_code')}"))
    if complete := offer.get("verification_uri_complete"):
        print(printable(f"or open {complete}"))
    sys.stdout.flush()


@client_command("gateway.example.org", flag("[SITE]", "the site (default: all of them)"))
def logout(args: Namespace) -> None:
    contact = required_site(args) if args.site else None
    if not contact or is_ssh(contact.host):
        for address in [contact.host] if contact else known_addresses():
            ssh_site(address).log_out()
    if not contact or not is_ssh(contact.host):
        for file in [_login_file(contact)] if contact else LoginFile.all():
            _forget(file)


def _forget(file: LoginFile) -> None:
    if not file.path.exists():
        warn(f"you are not logged in to {file.address}; grid-proxy-destroy removes a proxy")
        return
    with file.locked():
        try:
            session = file.read().session
        except GramError:  # This command is the cure for a damaged file.
            session = None
        file.path.unlink(missing_ok=True)
    if session and not oauth.revoke(session):
        warn(printable(f"your tokens are deleted here, but {session.issuer} did not revoke them"))


@client_command(
    "gateway.example.org https://wlcg.cern.ch/jwt/v1/any",
    flag("SITE", "the site's contact or name"),
    flag("AUDIENCE", "the audience of the tokens that the site may see, until you log out"),
)
def allow_audience(args: Namespace) -> None:
    if is_ssh((contact := required_site(args)).host):
        raise GramError(
            Code.BAD_SERVICE_CONTACT, "an ssh:// site takes no tokens; name a grid site"
        )
    file, audience = _login_file(contact), args.audience.strip()
    with file.locked():
        old = file.read()
        file.write(SavedLogin(old.session, tuple(sorted({*old.allowed_audiences, audience}))))
    print(printable(f"{file.address} may now see your tokens for {audience}."))


def _login_file(contact: ServiceContact) -> LoginFile:
    return LoginFile(host_and_port(contact.host, contact.port))


@client_command("gateway.example.org", _SITE, JSON)
def whoami(args: Namespace) -> None:
    contact = required_site(args)
    if is_ssh(contact.host):
        _show(args, {"site": contact.host, "accounts": [ssh_site(contact.host).cluster()["user"]]})
        return
    user = User.from_environment().at(contact.host, contact.port)
    fields = {"site": host_and_port(contact.host, contact.port), **user.describe()}
    try:
        at_site = HttpsClient(user, contact).call("GET", "")
    except GramError as error:
        if error.code != Code.NOT_IMPLEMENTED:  # A stock site does not say who its user is.
            if not args.json:
                _show(args, fields)
            raise
        at_site = {}
    _show(args, fields | {key: at_site[key] for key in ("groups", "accounts") if key in at_site})


def _show(args: Namespace, fields: Json) -> None:
    if args.json:
        print_json(fields)
        return
    for name, value in fields.items():
        if value:
            print(printable(f"{name + ':':12}{' '.join(value) if type(value) is list else value}"))
