"""Faults of credentials and secure connections. Each message names the cause and the cure."""


class GsiError(Exception):
    pass


class OutsideGridTrust(GsiError):
    """No CA of the trust folder vouches for a chain, which says nothing against the chain."""


class UntrustedCa(OutsideGridTrust):
    """A chain leads to a CA that is not in the trust folder."""

    def __init__(self, name: str, folder: object) -> None:
        super().__init__(
            f'the CA "{name}" is not trusted in {folder}; put its certificate and signing policy '
            "there, or set X509_CERT_DIR to a folder that has them"
        )
        self.name = name


class BrokenConnection(ConnectionError):
    """The peer hung up early, or does not speak TLS as we do."""
