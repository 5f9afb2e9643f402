"""grid-proxy-init: make a short-lived proxy from your certificate."""

import getpass
import os
import sys
from argparse import Namespace
from datetime import timedelta
from functools import partial
from pathlib import Path

from cryptography import x509

from clients.jobs.private_keys import holds_key
from clients.terminal.command import (
    GlobusFlagParser,
    UsageError,
    hours_and_minutes,
    print_error,
    whole_number,
)
from gsi import longterm, proxy
from gsi.credential import KEY_BITS, default_proxy_path, format_utc
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.trust import TrustFolder

_MAX_BITS = 16384
_MAX_POLICY_BYTES = 16 << 10


def _flags() -> GlobusFlagParser:
    flags = GlobusFlagParser(
        "Make a proxy, so that no pass phrase is needed for a while.",
        "grid-proxy-init -valid 24:00",
    )
    help_text = "the proxy's lifetime (default: 12:00)"
    file = partial(flags.option, metavar="FILE")
    flags.option("-valid", "-hours", metavar="H:M", parse=hours_and_minutes, help_text=help_text)
    flags.option(
        "-bits", metavar="N", parse=whole_number, help_text=f"the key size (default: {KEY_BITS})"
    )
    file("-cert", help_text="your certificate, as PEM or PKCS#12 (default: ~/.globus/usercert.pem)")
    file("-key", help_text="your private key, as PEM (default: ~/.globus/userkey.pem)")
    file(
        "-out", help_text="the file to write (default: $X509_USER_PROXY, or else /tmp/x509up_uUID)"
    )
    flags.switch("-pwstdin", help_text="read the pass phrase from standard input")
    flags.switch("-verify", help_text="check your certificate against the trusted CAs")
    flags.option("-certdir", metavar="FOLDER", help_text="the folder of trusted CAs, for -verify")
    flags.switch("-limited", help_text="make a limited proxy, which cannot submit jobs")
    flags.switch("-independent", help_text="make a proxy that has none of your rights")
    flags.option(
        "-path-length", metavar="N", parse=whole_number, help_text="allow N levels of delegation"
    )
    file("-policy", help_text="put the policy from FILE into the proxy; needs -pl")
    flags.option(
        "-pl", "-policy-language", metavar="OID", help_text="the language of the proxy's policy"
    )
    flags.switch("-rfc", help_text="make an RFC 3820 proxy (always the case)")
    flags.switch("-old", "-draft", help_text="refused: no current site accepts these proxy formats")
    flags.switch("-q", help_text="print nothing except errors")
    flags.switch("-debug", help_text="print the names of the files that are used")
    return flags


def main(arguments: list[str]) -> int:
    args = _flags().parse(arguments)
    report = (lambda _: None) if args.q else print
    terms, bits = _terms(args), KEY_BITS if args.bits is None else args.bits
    lifetime = timedelta(hours=12) if args.valid is None else args.valid
    if not KEY_BITS <= bits <= _MAX_BITS:
        raise UsageError(f"-bits must be from {KEY_BITS} to {_MAX_BITS}")
    if not lifetime:
        raise UsageError("-valid must be more than 0:00")
    certificate, key = longterm.locate(args.cert, args.key)
    out = Path(args.out or default_proxy_path())
    if args.debug:
        print(f"User Cert File: {certificate}\nUser Key File: {key}\nOutput File: {out}")

    issuer = longterm.load(certificate, key, partial(_pass_phrase, args.pwstdin))
    is_long_term = proxy.kind_of(issuer.certificate) is proxy.ProxyKind.NOT_A_PROXY
    if is_long_term and out.exists() and (out.samefile(key) or out.samefile(certificate)):
        raise GsiError(f"the proxy would overwrite {out}; name another file with -out")
    if out.is_file() and holds_key(out) and not proxy.is_proxy_file(out.read_bytes()):
        raise GsiError(f"the proxy would overwrite the key in {out}; name another file with -out")
    report(f"Your identity: {one_line(proxy.identity_of(issuer.chain))}")
    if issuer.seconds_left <= 0:
        raise GsiError(
            f"{certificate} expired at {format_utc(issuer.expires)}; ask your CA to renew it"
        )
    if args.verify:
        trust = TrustFolder(Path(args.certdir)) if args.certdir else TrustFolder.default()
        trust.verify(issuer.chain)
    new_proxy = proxy.make_proxy(issuer, lifetime, terms, bits)
    try:
        new_proxy.save(out)
    except OSError as error:
        raise GsiError(f"cannot write {out}: {error.strerror}; use -out FILE") from None
    report("Creating proxy ... Done")
    if args.verify:
        report("Proxy Verify OK")
    if issuer.seconds_left < lifetime.total_seconds() and not args.q:
        print_error(
            "Warning: your certificate expires sooner than requested, and so will the proxy"
        )
    report(f"Your proxy is valid until: {new_proxy.expires.astimezone().ctime()}")
    return 0


def _terms(args: Namespace) -> proxy.ProxyCertInfo:
    if args.draft:
        raise UsageError("no current site accepts -old or -draft proxies; leave that flag out")
    if args.policy and not args.policy_language:
        raise UsageError("-policy needs -pl")
    if sum(map(bool, [args.limited, args.independent, args.policy_language])) > 1:
        raise UsageError("give only one of -limited, -independent and -pl")
    language = (
        proxy.LIMITED if args.limited else proxy.INDEPENDENT if args.independent else proxy.FULL
    )
    text = None
    if args.policy:
        with open(args.policy, "rb") as file:
            if len(text := file.read(_MAX_POLICY_BYTES + 1)) > _MAX_POLICY_BYTES:
                raise UsageError(f"a policy can have at most {_MAX_POLICY_BYTES >> 10} KiB")
    if args.policy_language:
        try:
            language = x509.ObjectIdentifier(args.policy_language)
        except ValueError:
            raise UsageError("-pl takes an OID, such as 1.3.6.1.4.1.99.1") from None
    return proxy.cert_info(language, path_length=args.path_length, text=text)


def _pass_phrase(from_stdin: bool) -> bytes:
    if from_stdin:
        return sys.stdin.buffer.readline(4096).rstrip(b"\r\n")
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return os.fsencode(getpass.getpass("Enter GRID pass phrase for this identity:"))
    except (OSError, EOFError):
        raise GsiError(
            "the key needs a pass phrase; type it, or pipe it in with -pwstdin"
        ) from None
