"""Helpers for the client's side of GRAM."""

import queue
from contextlib import contextmanager

import pytest

from clients.transport.user import User
from gram.envelope import GramReply, take_reply, take_request
from gram.errors import GramError
from gram.messages import OutputRequest, Status
from gsi import proxy
from gsi.channel import TlsChannel
from gsi.listener import Endpoint, Listener


def output_of(job, stream="stdout", **options):
    return b"".join(job.output(OutputRequest(stream, **options))).decode()


def states_of(job):
    return [state.name for state, _ in job.status().history]


def refusal(action, *arguments, **options):
    """Return the code and the message of the GramError that the action must raise."""
    with pytest.raises(GramError) as raised:
        action(*arguments, **options)
    return raised.value.code, str(raised.value)


def with_proxy(user, *arguments, **options):
    return User(proxy.make_proxy(user.proxy, *arguments, **options), user.trust)


@contextmanager
def callback(user, ignore=0):
    """Listen for callbacks. Yield the URL, and a function that returns all states up to the end."""
    updates, ignored = queue.SimpleQueue(), iter(range(ignore))

    def serve(channel):
        update = Status.from_update(channel.read(take_request).fields)
        if next(ignored, None) is None:
            updates.put(update)
            channel.send(GramReply().encode())

    def states():
        names = [updates.get().state.name]
        return names if names[0] in ("DONE", "FAILED") else names + states()

    with Listener(Endpoint("localhost", "127.0.0.1"), user.proxy, user.trust, serve) as listener:
        yield listener.url + "/", states


def send_raw_gram(port, user, request):
    """Send bytes to a job contact without the client's checks, and return the reply's fields."""
    with TlsChannel.connect("localhost", port, user.proxy, user.trust) as channel:
        channel.send(request)
        return channel.read(take_reply).fields
