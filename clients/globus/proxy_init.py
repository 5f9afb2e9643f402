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
    Flags,
    UsageError,
    complain,
    hours_and_minutes,
    whole_number,
)
from gsi import longterm, proxy
from gsi.credential import KEY_BITS, default_proxy_path, moment
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.trust import TrustFolder

_MAX_BITS = 16384
_MAX_POLICY_BYTES = 16 << 10


def _flags() -> Flags:
    flags = Flags(
        "Make a proxy, so that no pass phrase is needed for a while.",
        "grid-proxy-init -valid 24:00",
    )
    flags.option("-valid", "-hours", takes="H:M", parse=hours_and_minutes, does="its life (12:00)")
    flags.option("-bits", takes="N", parse=whole_number, does=f"its key's size ({KEY_BITS})")
    flags.option("-cert", takes="FILE", does="PEM or PKCS#12 (~/.globus/usercert.pem)")
    flags.option("-key", takes="FILE", does="PEM (~/.globus/userkey.pem)")
    flags.option("-out", takes="FILE", does="$X509_USER_PROXY, or else /tmp/x509up_uUID")
    flags.switch("-pwstdin", does="read the pass phrase from standard input")
    flags.switch("-verify", does="check your certificate against the trusted CAs")
    flags.option("-certdir", takes="FOLDER", does="the trusted CAs, for -verify")
    flags.switch("-limited", does="a proxy that cannot submit jobs")
    flags.switch("-independent", does="a proxy with none of your rights")
    flags.option("-path-length", takes="N", parse=whole_number, does="allow N proxies below it")
    flags.option("-policy", takes="FILE", does="a policy to put in it; needs -pl")
    flags.option("-pl", "-policy-language", takes="OID", does="the language of that policy")
    flags.switch("-rfc", does="an RFC 3820 proxy, as always")
    flags.switch("-old", "-draft", does="refused: no current site accepts these")
    flags.switch("-q", does="print nothing")
    flags.switch("-debug", does="name the files that are used")
    return flags


def main(arguments: list[str]) -> int:
    given = _flags().parse(arguments)
    say = (lambda _: None) if given.q else print
    terms, bits = _terms(given), KEY_BITS if given.bits is None else given.bits
    lifetime = timedelta(hours=12) if given.valid is None else given.valid
    if not KEY_BITS <= bits <= _MAX_BITS:
        raise UsageError(f"-bits must be from {KEY_BITS} to {_MAX_BITS}")
    if not lifetime:
        raise UsageError("-valid must be more than 0:00")
    certificate, key = longterm.locate(given.cert, given.key)
    out = Path(given.out or default_proxy_path())
    if given.debug:
        print(f"User Cert File: {certificate}\nUser Key File: {key}\nOutput File: {out}")

    issuer = longterm.load(certificate, key, partial(_pass_phrase, given.pwstdin))
    is_lasting = proxy.kind_of(issuer.certificate) is proxy.Kind.NOT_A_PROXY
    if is_lasting and out.exists() and (out.samefile(key) or out.samefile(certificate)):
        raise GsiError(f"the proxy would overwrite {out}; name another file with -out")
    if out.is_file() and holds_key(out) and not proxy.is_proxy_file(out.read_bytes()):
        raise GsiError(f"the proxy would overwrite the key in {out}; name another file with -out")
    say(f"Your identity: {one_line(proxy.identity_of(issuer.chain))}")
    if issuer.seconds_left <= 0:
        raise GsiError(
            f"{certificate} expired at {moment(issuer.expires)}; ask your CA to renew it"
        )
    if given.verify:
        trust = TrustFolder(Path(given.certdir)) if given.certdir else TrustFolder.default()
        trust.verify(issuer.chain)
    made = proxy.make_proxy(issuer, lifetime, terms, bits)
    try:
        made.save(out)
    except OSError as error:
        raise GsiError(f"cannot write {out}: {error.strerror}; name another with -out") from None
    say("Creating proxy ... Done")
    if given.verify:
        say("Proxy Verify OK")
    if issuer.seconds_left < lifetime.total_seconds() and not given.q:
        complain("Warning: your certificate expires sooner than asked, and so will the proxy")
    say(f"Your proxy is valid until: {made.expires.astimezone().ctime()}")
    return 0


def _terms(given: Namespace) -> proxy.Terms:
    if given.draft:
        raise UsageError("no current site accepts -old or -draft proxies; leave that flag out")
    if given.policy and not given.policy_language:
        raise UsageError("-policy needs -pl")
    if sum(map(bool, [given.limited, given.independent, given.policy_language])) > 1:
        raise UsageError("give only one of -limited, -independent and -pl")
    language = (
        proxy.LIMITED if given.limited else proxy.INDEPENDENT if given.independent else proxy.FULL
    )
    text = None
    if given.policy:
        with open(given.policy, "rb") as file:
            if len(text := file.read(_MAX_POLICY_BYTES + 1)) > _MAX_POLICY_BYTES:
                raise UsageError(f"a policy can have at most {_MAX_POLICY_BYTES >> 10} KiB")
    if given.policy_language:
        try:
            language = x509.ObjectIdentifier(given.policy_language)
        except ValueError:
            raise UsageError("-pl takes an OID, such as 1.3.6.1.4.1.99.1") from None
    return proxy.terms(language, path_length=given.path_length, text=text)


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
