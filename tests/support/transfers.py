"""Helpers that copy and serve files."""

import os
from contextlib import contextmanager

from gass.access import StorageAccess
from gass.copier import Copier, Transfer
from gass.retry_policy import RetryPolicy
from gass.rules import StagingRules
from gass.server import FileServer
from gass.storage_pool import StoragePool
from gram.checksums import Checksum
from gram.locations import file_url, is_url, parse_url
from gsi.listener import Endpoint, Listener


def copier_for(user, rules=None, seconds=0, **parts):
    rules = rules or StagingRules()
    access = StorageAccess(
        credential=lambda: user.proxy,
        identity=user.identity,
        trust=user.trust,
        writer=1,
        rules=rules,
    )
    retry_policy = RetryPolicy(seconds=seconds, stall_seconds=rules.stall_seconds)
    return Copier(StoragePool(access), retry_policy, **parts)


def transfer(source, destination, checksum=None):
    ends = (
        parse_url(end)
        if is_url(str(end))
        else file_url(os.path.abspath(end) + ("/" if str(end).endswith("/") else ""))
        for end in (source, destination)
    )
    return Transfer(*ends, checksum and Checksum.parse(checksum))


@contextmanager
def serving(user, serve=None):
    serve = serve or FileServer(bool, bool, {}).serve
    with Listener(Endpoint("localhost", "127.0.0.1"), user.proxy, user.trust, serve) as listener:
        yield listener.url
