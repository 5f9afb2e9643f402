"""grid-proxy-info: describe a proxy, or test whether it will last."""

from argparse import Namespace
from pathlib import Path

from OpenSSL import crypto

from clients.terminal.command import Flags, hours_and_minutes, whole_number
from gsi.credential import Credential, default_proxy_path, read_proxy
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.proxy import identity_of, kind_of

_FACTS = {
    ("-s", "-subject"): "its name",
    ("-i", "-issuer"): "the name of its signer",
    ("-identity",): "whom it stands for",
    ("-type",): "its kind",
    ("-strength",): "its key's size in bits",
    ("-path",): "its file",
    ("-timeleft",): "the seconds until it expires, or -1",
    ("-text",): "the whole certificate",
    ("-all",): "a summary (the default)",
}


def _flags() -> Flags:
    flags = Flags("Describe your proxy.", "grid-proxy-info -exists -valid 2:00 || grid-proxy-init")
    flags.option("-f", "-file", takes="FILE", does="$X509_USER_PROXY, or else /tmp/x509up_uUID")
    for names, does in _FACTS.items():
        flags.add_argument(
            *names, action="append_const", dest="facts", const=names[-1][1:], help=does
        )
    flags.switch("-rfc2253", does="print names in RFC 2253's form")
    flags.switch("-e", "-exists", does="only exit 0 if the proxy is valid, and 1 if not")
    does = "with -e, the time that must be left"
    flags.option("-v", "-valid", "-h", "-hours", takes="H:M", parse=hours_and_minutes, does=does)
    flags.option("-b", "-bits", takes="N", parse=whole_number, does="with -e, the least key size")
    flags.switch("-d", "-debug", does="with -e, say what is wrong")
    return flags


def main(arguments: list[str]) -> int:
    given = _flags().parse(arguments)
    path = Path(given.file or default_proxy_path())
    try:
        proxy = read_proxy(path)
    except GsiError:
        if given.exists and not given.debug:
            return 1
        raise
    facts = _facts(proxy, path, given)
    for name in given.facts or ([] if given.exists else ["all"]):
        print(facts[name])
    needed = given.valid.total_seconds() if given.valid else 0
    is_good = proxy.seconds_left > needed and proxy.key.key_size >= (given.bits or 0)
    return 1 if given.exists and not is_good else 0


def _facts(proxy: Credential, path: Path, given: Namespace) -> dict[str, object]:
    certificate, left = proxy.certificate, int(proxy.seconds_left)
    names = {
        "subject": certificate.subject,
        "issuer": certificate.issuer,
        "identity": identity_of(proxy.chain),
    }
    facts: dict[str, object] = {
        key: name.rfc4514_string() if given.rfc2253 else one_line(name)
        for key, name in names.items()
    }
    facts |= {"type": kind_of(certificate).value, "strength": proxy.key.key_size, "path": path}
    minutes, seconds = divmod(max(left, 0), 60)
    summary = facts | {
        "strength": f"{proxy.key.key_size} bits",
        "timeleft": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
    }
    text = crypto.dump_certificate(crypto.FILETYPE_TEXT, crypto.X509.from_cryptography(certificate))
    return facts | {
        "timeleft": left if left > 0 else -1,
        "text": text.decode(errors="replace").rstrip(),
        "all": "\n".join(f"{key:9}: {value}" for key, value in summary.items()),
    }
