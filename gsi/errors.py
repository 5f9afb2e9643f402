"""Errors of credentials and secure connections. Each message gives the cause and a hint."""


class GsiError(Exception):
    """A credential is unusable, or a peer is not trusted."""


class OutsideGridTrust(GsiError):
    """No CA in the trust folder covers the chain. The chain may still be valid elsewhere."""


class UntrustedCa(OutsideGridTrust):
    """A chain leads to a CA that is not in the trust folder."""

    def __init__(self, name: str, folder: object) -> None:
        super().__init__(
            f'the CA "{name}" is not trusted in {folder}; put its certificate and signing policy '
            "there, or set X509_CERT_DIR to a folder that has them"
        )
        self.name, self.folder = name, folder


class BrokenConnection(ConnectionError):
    """The peer closed the connection early, or does not speak the expected protocol."""


class TlsAlert(BrokenConnection):
    """The peer sent a TLS alert, usually because it refuses this side's certificate."""


class TruncatedMessage(BrokenConnection):
    """The connection ended, or broke the protocol, before a whole HTTP message had arrived."""


def connection_error(message: str) -> BrokenConnection:
    """Return the error for a message with OpenSSL's reason, such as "tlsv1 alert unknown ca"."""
    return TlsAlert(message) if " alert " in message else BrokenConnection(message)
