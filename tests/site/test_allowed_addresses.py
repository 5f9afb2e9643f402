"""The addresses that a site allows for staging and callbacks. No test connects to a cloud."""

import socket

import psutil
import pytest

from gass.rules import StagingRules
from gram.states import State
from support.gram import callback, refusal
from support.harness import Harness
from support.processes import eventually
from support.rsl import sh
from support.servers import web
from support.transfers import copier_for, transfer

GUARDED = StagingRules(guards_own_addresses=True)


@pytest.fixture
def user(site):
    return site.user()


@pytest.fixture
def resolve_to(user, monkeypatch):
    """Return a function that resolves all names to one address. Any connection fails the test."""

    def set_address(address):
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (address, 0))])
        monkeypatch.setattr(socket, "create_connection", lambda *_: pytest.fail("it connected"))

    return set_address


@pytest.mark.parametrize(
    "address",
    [
        *("169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
        *("fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "fd00:c1::a9fe:a9fe", "fd00:42::42"),
        *("fd00:a9fe:a9fe::1", "fe80::a9fe:a9fe%1", "::ffff:168.63.129.16", "64:ff9b::a9fe:a9fe"),
    ],
)
def test_staging_refuses_a_name_that_resolves_to_a_metadata_service(
    user, resolve_to, monkeypatch, address
):
    resolve_to(address)
    for web_proxy in ("", "http://proxy.test"):
        monkeypatch.setenv("http_proxy", web_proxy)
        with pytest.raises(OSError, match="does not stage to or from innocent"):
            copier_for(user).copy(transfer("http://innocent.test/x", "x"))


@pytest.mark.parametrize("scheme", ["http", "ftp", "sftp"])
def test_staging_refuses_a_name_that_resolves_to_the_site_s_own_host(user, resolve_to, scheme):
    interfaces = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    own = [entry.address for entry in interfaces if entry.family == socket.AF_INET]
    for address in ["127.8.8.8", "::1", "0.0.0.0", "::ffff:127.0.0.1", *own]:
        resolve_to(address)
        with pytest.raises(OSError, match=r"own host|does not stage"):
            copier_for(user, GUARDED).copy(transfer(f"{scheme}://innocent.test/x", "x"))


def test_an_admin_can_allow_staging_from_the_site_s_own_host(user):
    with web(lambda handler: handler.reply(200, b"data")) as server:
        for more in ({"own_ports": [server.server_port]}, {"hosts": ["127.0.0.0/8"]}):
            rules = StagingRules(guards_own_addresses=True, **more)
            assert copier_for(user, rules).copy(transfer(f"{server.url}/x", "x")).size == 4


def test_a_redirect_to_another_port_of_the_site_s_own_host_is_refused(user):
    with web(print) as private, web(lambda h: h.reply(302, Location=f"{private.url}/x")) as public:
        rules = StagingRules(guards_own_addresses=True, own_ports=[public.server_port])
        with pytest.raises(OSError, match="own host"):
            copier_for(user, rules).copy(transfer(f"{public.url}/x", "x"))
    assert not private.requests


def test_a_callback_to_a_denied_host_is_refused(sites_folder):
    with Harness(sites_folder, sections='[staging]\ndenied_hosts = ["127.0.0.1", "::1"]') as site:
        for host in ("127.0.0.1", "[::1]"):
            code, message = refusal(site.submit, sh("true"), callback=f"https://{host}:1/")
            assert (code, "allow no callback" in message) == (77, True)
        with callback(site.user()) as (url, _):
            assert site.finish(sh("true"), callback=url).state is State.DONE
            eventually(lambda: "deny a callback to localhost (127.0.0.1)" in site.log.read_text())
    site.check_log()
