"""A site's settings, with their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gram.contacts import DEFAULT_PORT, DEFAULT_SERVICE, host_and_port
from gsi.trust import MAX_CHAIN_LENGTH
from rsl.evaluate import MAX_EXPANSION
from rsl.parser import MAX_DEPTH, MAX_LENGTH

FILE_NAME = "gramway.toml"
FORMAT = 1


STANDARD_SERVICES = {DEFAULT_SERVICE: "fork", f"{DEFAULT_SERVICE}-fork": "fork"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/site.md says what each one means."""

    folder: Path
    shared: bool = False
    lowest_uid: int = 1000
    host: str = "localhost"
    listen: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    job_ports: range | None = None
    trust_folder: Path
    host_certificate: Path
    host_key: Path
    grid_mapfile: Path
    ban_list: Path
    state_folder: Path
    audit_log: Path
    jobs_folder: Path  # this and the next are for `Account.place`
    cache_folder: Path
    key_reuse_seconds: float = 3600
    cancel_grace_seconds: float = 5
    keep_days: float = 7
    fork_slots: int = 1024
    max_request_bytes: int = MAX_LENGTH
    max_expanded_bytes: int = MAX_EXPANSION
    max_rsl_depth: int = MAX_DEPTH
    max_count: int = 4096
    max_chain_length: int = MAX_CHAIN_LENGTH
    max_unauthenticated: int = 2000
    max_jobs: int = 200_000
    max_managers: int = 400
    min_free_megabytes: int = 32
    handshake_seconds: float = 20
    request_seconds: float = 60
    environment: dict[str, str] = field(default_factory=dict)
    services: Mapping[str, str]  # the adapter of each

    @property
    def contact(self) -> str:
        return host_and_port(self.host, self.port)
