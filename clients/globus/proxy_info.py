"""grid-proxy-info: describe a proxy, or test whether it is valid for long enough."""

from argparse import Namespace
from pathlib import Path

from OpenSSL import crypto

from clients.terminal.command import GlobusFlagParser, hours_and_minutes, print_error, whole_number
from gsi import voms
from gsi.credential import Credential, default_proxy_path, format_utc, read_proxy
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.proxy import identity_of, kind_of

_FIELD_FLAGS = {
    ("-s", "-subject"): "print the proxy's subject",
    ("-i", "-issuer"): "print the subject of the proxy's issuer",
    ("-identity",): "print the identity that the proxy represents",
    ("-type",): "print the proxy's type",
    ("-strength",): "print the key size in bits",
    ("-path",): "print the path of the proxy file",
    ("-timeleft",): "print the seconds until the proxy expires, or -1 if it has expired",
    ("-fqan",): "print the groups and roles that its VOMS attributes claim, one on each line",
    ("-text",): "print the whole certificate",
    ("-all",): "print a summary (the default)",
}


def _flags() -> GlobusFlagParser:
    flags = GlobusFlagParser(
        "Describe your proxy.", "grid-proxy-info -exists -valid 2:00 || grid-proxy-init"
    )
    help_text = "the proxy file (default: $X509_USER_PROXY, or else /tmp/x509up_uUID)"
    flags.option("-f", "-file", metavar="FILE", help_text=help_text)
    for names, help_text in _FIELD_FLAGS.items():
        flags.add_argument(
            *names, action="append_const", dest="fields", const=names[-1][1:], help=help_text
        )
    flags.switch("-rfc2253", help_text="print names in RFC 2253's form")
    flags.switch("-e", "-exists", help_text="exit with 0 if the proxy is valid, and with 1 if not")
    help_text = "with -e, the time for which the proxy must still be valid"
    flags.option(
        "-v", "-valid", "-h", "-hours", metavar="H:M", parse=hours_and_minutes, help_text=help_text
    )
    flags.option(
        "-b", "-bits", metavar="N", parse=whole_number, help_text="with -e, the minimum key size"
    )
    flags.switch("-d", "-debug", help_text="with -e, print why the proxy cannot be read")
    return flags


def main(arguments: list[str]) -> int:
    args = _flags().parse(arguments)
    path = Path(args.file or default_proxy_path())
    try:
        proxy = read_proxy(path)
    except GsiError:
        if args.exists and not args.debug:
            return 1
        raise
    fields = _fields(proxy, path, args)
    for name in args.fields or ([] if args.exists else ["all"]):
        print(fields[name])
    seconds_needed = args.valid.total_seconds() if args.valid else 0
    is_valid = proxy.seconds_left > seconds_needed and proxy.key.key_size >= (args.bits or 0)
    return 1 if args.exists and not is_valid else 0


def _fields(proxy: Credential, path: Path, args: Namespace) -> dict[str, object]:
    certificate, seconds_left = proxy.certificate, int(proxy.seconds_left)
    names = {
        "subject": certificate.subject,
        "issuer": certificate.issuer,
        "identity": identity_of(proxy.chain),
    }
    fields: dict[str, object] = {
        key: name.rfc4514_string() if args.rfc2253 else one_line(name)
        for key, name in names.items()
    }
    fields |= {"type": kind_of(certificate).value, "strength": proxy.key.key_size, "path": path}
    minutes, seconds = divmod(max(seconds_left, 0), 60)
    summary = fields | {
        "strength": f"{proxy.key.key_size} bits",
        "timeleft": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
    }
    lines = [f"{key:9}: {value}" for key, value in summary.items()]
    groups = _voms_certificates(proxy)
    for group in groups:
        lines.append(
            f"VO       : {group.vo}, from {group.server}, until {format_utc(group.expires)}"
        )
        lines += [f"attribute: {fqan}" for fqan in group.fqans]
    text = crypto.dump_certificate(crypto.FILETYPE_TEXT, crypto.X509.from_cryptography(certificate))
    return fields | {
        "timeleft": seconds_left if seconds_left > 0 else -1,
        "text": text.decode(errors="replace").rstrip(),
        "fqan": "\n".join(fqan for group in groups for fqan in group.fqans),
        "all": "\n".join(lines),
    }


def _voms_certificates(proxy: Credential) -> tuple[voms.AttributeCertificate, ...]:
    try:
        return voms.certificates_in(proxy.chain)
    except GsiError as error:
        print_error(f"Warning: {error}")
        return ()
