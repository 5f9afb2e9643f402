"""Proxies from `voms-proxy-fake`, whose groups count only if the site's vomsdir confirms them."""

import itertools
from datetime import timedelta
from pathlib import Path

import pytest
from cryptography import x509

from clients.jobs.https_job import open_job
from clients.transport.user import User
from gatekeeper.ca.key_pairs import save_pair
from gatekeeper.launcher.accounts import own_account
from gram.contacts import JobContact
from gsi.ca import CertificateAuthority
from gsi.credential import Credential, read_proxy
from gsi.names import one_line
from gsi.proxy import make_proxy
from gsi.trust import TrustFolder
from lab import stock
from support.harness import Harness
from support.processes import require_programs, run

EXTENSION = "1.3.6.1.4.1.8005.100.100.5"
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def vo_site(tmp_path_factory):
    """Yield a site that maps the role pilot of the VO cms, whose server is `voms`."""
    require_programs("voms-proxy-fake")
    entry = f'[[map]]\nfqan = "/cms/Role=pilot"\naccount = "{own_account().name}"\n'
    site = Harness(top := tmp_path_factory.mktemp("voms") / "it", sections=entry)
    authority = CertificateAuthority(Credential.from_pem((site.folder / "ca.pem").read_bytes()))
    stranger = CertificateAuthority.create(
        *(part.value for part in list(authority.subject_for("x"))[:2])
    )
    holders = {name: authority.issue_user(name) for name in ("ada", "bob")}
    holders |= {name: authority.issue_host([f"{name}.example.org"]) for name in ("voms", "other")}
    holders["imitation"] = stranger.issue_host(
        ["voms.example.org"]
    )  # Even its CA has the same name.
    for name, credential in holders.items():
        save_pair(credential, top / f"{name}.pem", top / f"{name}.key")
    server = holders["voms"].certificate
    (folder := site.settings.vomsdir / "cms").mkdir(parents=True)
    chains = [
        "/O=Old/CN=voms",
        "/O=Old/CN=CA",
        "------ NEXT CHAIN ------",
        one_line(server.subject),
        one_line(server.issuer),
    ]
    (folder / "voms.example.org.lsc").write_text("\r\n".join(chains))
    with site:
        yield site
    site.check_log()


def fake(
    site, *flags, holder="ada", server="voms", vo="cms", fqan="/cms/Role=pilot/Capability=NULL"
):
    top, path = site.folder.parent, Path(f"proxy{next(NUMBERS)}").absolute()
    files = "-cert", top / f"{holder}.pem", "-key", top / f"{holder}.key", "-out", path
    files += "-hostcert", top / f"{server}.pem", "-hostkey", top / f"{server}.key"
    claims = ("-voms", vo, "-uri", "voms.example.org:15002", "-fqan", fqan) if vo else ()
    done = run(
        "voms-proxy-fake",
        "-q",
        "-rfc",
        "-certdir",
        site.settings.trust_folder,
        *files,
        *claims,
        *flags,
    )
    assert path.exists(), done
    return path


def with_attributes_of(site, source, edit=bytes, holder="ada"):
    """Return a new proxy that has the attribute certificate of another."""
    extensions = read_proxy(source).certificate.extensions
    der = extensions.get_extension_for_oid(x509.ObjectIdentifier(EXTENSION)).value.value
    return fake(site, "-extension", f"{EXTENSION}~{edit(der).hex()}", holder=holder, vo="")


def outcome(site, proxy):
    done = site.gramway("run", "/bin/echo", "ran", env={"X509_USER_PROXY": str(proxy)})
    return done.stdout + done.stderr


@pytest.mark.parametrize("flags", [(), ("-newformat",)])
def test_a_verified_role_is_mapped(vo_site, flags):
    assert outcome(vo_site, fake(vo_site, *flags)) == "ran\n"


def test_the_role_counts_in_a_proxy_of_the_proxy_and_for_stock_clients(vo_site):
    proxy = fake(vo_site, "-path-length", "9")
    make_proxy(read_proxy(proxy), timedelta(hours=1)).save(Path("child"))
    assert (
        outcome(vo_site, "child") == outcome(vo_site, with_attributes_of(vo_site, proxy)) == "ran\n"
    )
    if missing := stock.missing_for_clients():
        pytest.skip(missing)
    variables = {"X509_USER_PROXY": str(proxy)}
    done = vo_site.command(
        "globus-job-run", vo_site.address, "/bin/echo", "ran", stock=True, env=variables
    )
    assert done.stdout == "ran\n"


REFUSED = {
    "no role": (lambda site: fake(site, fqan="/cms"), 'with the groups "/cms"'),
    "no attributes": (lambda site: fake(site, vo=""), "with no groups"),
    "an unlisted server": (lambda site: fake(site, server="other"), "is not the server in"),
    "its own signature": (lambda site: fake(site, server="ada"), "is not the server in"),
    "an imitated server": (lambda site: fake(site, server="imitation"), "does not count"),
    "an unlisted VO": (lambda site: fake(site, vo="atlas"), "cannot read atlas/voms.example"),
    "a path as the VO": (lambda site: fake(site, vo="../vomsdir/cms"), "malformed"),
    "another VO's group": (lambda site: fake(site, "-fqan", "/cmsx"), "a group of another VO"),
    "expired": (lambda site: fake(site, "-pastac", "2:00", "-vomslife", "1"), "it expired at"),
    "a critical extension": (lambda site: fake(site, "-acextension", "1.2.3/true:x"), "critical"),
    "forged": (
        lambda site: with_attributes_of(
            site, fake(site, fqan="/cms/Role=guest"), lambda der: der.replace(b"guest", b"pilot")
        ),
        "its signature is invalid",
    ),
    "borrowed": (
        lambda site: with_attributes_of(site, fake(site), holder="bob"),
        "for another certificate",
    ),
    "cut short": (
        lambda site: with_attributes_of(site, fake(site), lambda der: der[:200]),
        "malformed",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_attributes_that_are_not_verified_do_not_count(vo_site, case):
    make, message = REFUSED[case]
    text = outcome(vo_site, make(vo_site))
    assert ("the site maps no account to" in text, message in text) == (True, True), text


@pytest.mark.parametrize(
    "tags", [b"\x86\xa0\x30\x30", b"\x86\xa0\x30\x30\x30"], ids=["rfc", "voms"]
)
def test_attributes_with_target_hosts_count_only_at_those(vo_site, tags):
    def for_host(der):
        for tag in tags:
            der = bytes([tag, len(der)]) + der
        return fake(vo_site, "-acextension", f"2.5.29.55/true~{der.hex()}")

    assert outcome(vo_site, for_host(b"LocalHost")) == "ran\n"
    assert "limited to other hosts" in outcome(vo_site, for_host(b"other.example.org"))


def test_a_waiting_command_takes_a_new_proxy_when_its_attributes_end(vo_site, monkeypatch):
    old, new = fake(vo_site, "-pastac", "0:58", "-vomslife", "1"), fake(vo_site)
    trust = vo_site.settings.trust_folder
    monkeypatch.setenv("X509_USER_PROXY", str(fake(vo_site, holder="bob")))
    job = open_job(User(read_proxy(old), TrustFolder(trust)), JobContact("localhost", 1, 1, 1))
    job.use_valid_proxy()
    assert job.user.proxy.chain == read_proxy(old).chain
    monkeypatch.setenv("X509_USER_PROXY", str(new))
    job.use_valid_proxy()
    assert job.user.proxy.chain == read_proxy(new).chain


def test_the_user_and_the_admin_can_see_the_attributes(vo_site):
    proxy = fake(vo_site, "-fqan", "/cms/Role=NULL/Capability=NULL")
    assert (
        vo_site.command("grid-proxy-info", "-f", proxy, "-fqan").stdout == "/cms/Role=pilot\n/cms\n"
    )
    assert "attribute: /cms/Role=pilot\n" in vo_site.command("grid-proxy-info", "-f", proxy).stdout
    done = vo_site.gramway("admin", "explain", vo_site.folder, "--proxy", proxy)
    assert "entry 1 (fqan /cms/Role=pilot) is the first that matches" in done.stdout
