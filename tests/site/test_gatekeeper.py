"""The protocol at the gatekeeper and at job contacts."""

import socket
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from OpenSSL import SSL

from clients.jobs.gram_job import GramJob
from clients.jobs.handle import wait_for_end
from clients.transport import gram_client
from clients.transport.user import User
from gatekeeper.ca import users as site_users
from gram import messages
from gram.envelope import GramRequest, take_reply
from gram.errors import GramError
from gram.messages import JobRequest
from gram.states import Signal, State
from gsi import proxy
from gsi.ca import CertificateAuthority
from gsi.channel import TlsChannel
from gsi.credential import Credential
from gsi.framing import take_byte
from gsi.tls import TlsSession, context_for
from support.forgery import crl, forged_proxy
from support.gram import callback, output_of, refusal, send_raw_gram, with_proxy
from support.processes import Pipe, eventually
from support.rsl import KEPT, sh


def job_proxy(site, user=None, **options):
    return Credential.from_pem(site.run(sh('cat "$X509_USER_PROXY"'), user, **options).out.encode())


@pytest.mark.parametrize("version", [SSL.TLS1_2_VERSION, SSL.TLS1_3_VERSION])
def test_a_job_runs_over_each_tls_version(site, version):
    user = site.user()
    context_for(user.proxy).set_max_proto_version(version)
    with gram_client.gatekeeper_connection(user, site.contact) as channel:
        assert channel.session.is_tls13 == (version == SSL.TLS1_3_VERSION)
    assert site.run(sh("echo hi"), user).out == "hi\n"


def test_an_untrusted_limited_or_expired_proxy_is_refused_with_the_reason(new_site):
    site = new_site()
    user = site.user()
    untrusted = User(
        proxy.make_proxy(CertificateAuthority.create("Other", "Grid").issue_user("X")), user.trust
    )
    limited = with_proxy(user, info=proxy.cert_info(proxy.LIMITED))
    expired = User(forged_proxy(user.proxy, hours=(-2, -1)), user.trust)
    for caller, expected in [
        (untrusted, "does not trust your CA"),
        (limited, "limited"),
        (expired, "expired"),
    ]:
        for attempt in (
            refusal(gram_client.ping, caller, site.contact),
            refusal(site.submit, sh("true"), caller),
        ):
            assert attempt[0] == 7
            assert expected in attempt[1]


def test_a_caller_with_no_certificate_is_refused(site):
    session = TlsSession(SSL.Context(SSL.TLS_METHOD), server_name="localhost")
    connection = socket.create_connection(("localhost", site.contact.port))
    with TlsChannel(connection, session, site.user().trust) as channel:
        channel.read(take_byte)
        channel.send(b"0", GramRequest("ping/jobmanager").encode("localhost"))
        assert channel.read(take_reply).status == 403


def test_mapping_changes_and_revocations_apply_without_a_restart(new_site):
    site = new_site()
    user, mapfile = site.user(), site.settings.grid_mapfile
    mapped = mapfile.read_text()
    for text, expected in [
        ("", "not in the site's grid-mapfile"),
        (f'"{user.identity}" other', "only as"),
    ]:
        mapfile.write_text(text)
        assert expected in refusal(gram_client.ping, user, site.contact)[1]
    mapfile.write_text(mapped)
    job = site.run(sh("true")).job
    (ca_file,) = site.settings.trust_folder.glob("*.0")
    ca = Credential.from_pem((site.folder / "ca.pem").read_bytes())
    owner = Credential.from_pem(b"".join(p.read_bytes() for p in site.folder.glob("users/*/user*")))
    ca_file.with_suffix(".r0").write_bytes(crl(ca, owner))
    assert "revoked" in refusal(gram_client.ping, user, site.contact)[1]
    assert "revoked" in refusal(job.status)[1]


def test_a_job_contact_accepts_requests_only_from_the_job_s_owner(new_site):
    site, go = new_site(), Pipe("go")
    site_users.add_user(site.settings, "eve")
    job, eve = site.submit(sh("read x <go", KEPT)), site.user("eve")
    eves_port = site.run(sh("true"), eve).job.contact.port
    assert eves_port != job.contact.port
    for port in (job.contact.port, eves_port):
        for command in ("status", "cancel", "renew", "signal 1", messages.OUTPUT, messages.CLEAN):
            fields = send_raw_gram(
                port, eve, GramRequest(job.contact.path, messages.command(command)).encode("h")
            )
            assert (fields["failure-code"], fields["status"]) == ("162", "0")
    assert refusal(GramJob(eve, job.contact).cancel)[0] == 162
    go.send()
    assert wait_for_end(job).state is State.DONE
    limited = with_proxy(job.user, info=proxy.cert_info(proxy.LIMITED))
    assert GramJob(limited, job.contact).status().state is State.DONE


def test_an_invalid_request_to_a_job_contact_gets_its_error_code(site):
    job = site.run(sh("true")).job

    def code(fields, target=job.contact.path, before=b""):
        return int(
            send_raw_gram(
                job.contact.port, job.user, before + GramRequest(target, fields).encode("h")
            )["failure-code"]
        )

    status = messages.command("status")
    assert code(status, str(job.contact)) == code(status, before=b"0") == 0
    assert code(status, "/1/99999999999999999999/") == code(status, "/elsewhere") == 156
    assert code({**status, "protocol-version": 1}) == 49
    expected = {"dance": 92, "": 92, "signal 99": 108, "signal x": 91, "signal 5 commit": 133}
    expected |= {"unregister https://h:9/": 78, "register 8 ftp://h/": 77}
    assert {command: code(messages.command(command)) for command in expected} == expected


def test_an_invalid_job_request_gets_its_error_code(site):
    with gram_client.gatekeeper_connection(site.user(), site.contact) as channel:
        channel.send(b"0")
        request = GramRequest("/jobmanager", JobRequest(sh("true")).to_fields())
        assert gram_client.send_request(channel, "localhost", request)["status"] == "29"
    assert refusal(site.submit, sh("x" * (2 << 20)))[0] == 2
    assert refusal(site.submit, "&(" * 20_000)[0] == 48
    assert refusal(site.submit, "|(&(executable=a))")[0] == 48
    code, message = refusal(gram_client.ping, site.user(), site.contact._replace(service="nosuch"))
    assert (code, "jobmanager-fork" in message) == (93, True)


def test_a_request_far_larger_than_the_limit_of_stock_globus_runs(site):
    arguments = " ".join(f"word{n}" for n in range(20_000))
    assert site.run(f"&(&(executable=/bin/echo))(arguments={arguments})").out == arguments + "\n"


def test_invalid_data_on_the_port_does_not_affect_later_jobs(site):
    for data in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"\x16\x03\x01\x00\x04abcd",
        b"\0\0\0\0\xff\xff\xff\xff",
    ):
        with socket.create_connection(("localhost", site.contact.port)) as connection:
            connection.sendall(data)
            assert len(connection.makefile("rb").read()) < 100
    assert site.run(sh("echo well")).out == "well\n"


def test_callbacks_skip_idle_states_keep_their_order_and_are_retried(site):
    staging = "(file_stage_in=(file:/etc/shells a))(file_stage_out=(a file:/dev/null))"
    for more, ignore, mask, expected in [
        ("", 0, 0xFFFFF, ["ACTIVE", "DONE"]),
        (staging, 1, 0xFFFFF, ["STAGE_IN", "ACTIVE", "STAGE_OUT", "DONE"]),
        (staging, 0, State.DONE, ["DONE"]),
    ]:
        with callback(site.user(), ignore) as (url, states):
            site.submit(sh("true", more), callback=url, mask=mask)
            assert states() == expected


def test_a_callback_can_be_registered_and_unregistered(site):
    go, user = Pipe("go"), site.user()
    with callback(user) as (first, _), callback(user) as (second, states):
        job = site.submit(sh("read x <go"), callback=first)
        job.unregister(first)
        job.register(second)
        go.send()
        assert states()[-1] == "DONE"
        assert refusal(job.unregister, first)[0] == 78


def test_a_two_phase_job_waits_for_a_commit_before_its_start_and_its_clean_up(site):
    job = site.submit(sh("touch ran", "(two_phase=30)(file_clean_up=ran)"))
    assert refusal(job.signal, Signal.COMMIT_END, "commit")[0] == 94
    assert job.signal(Signal.COMMIT_EXTEND, "20").state is State.UNSUBMITTED
    assert not site.job_folder(job).exists()
    for _ in range(2):
        job.signal(Signal.COMMIT_REQUEST, "commit")
    assert wait_for_end(job).state is State.DONE
    assert Path("ran").exists()
    job.signal(Signal.COMMIT_END, "commit")
    eventually(lambda: not Path("ran").exists())


def test_a_job_that_is_never_committed_never_runs(site):
    Path("mine").touch()
    job = site.submit(sh("touch ran", "(two_phase=1)(file_clean_up=mine)"))
    assert wait_for_end(job).failure_code == 111
    assert refusal(job.signal, Signal.COMMIT_REQUEST, "commit")[0] == 111
    assert site.submit(sh("touch ran", "(two_phase=60)")).cancel().failure_code == 8
    assert [path.name for path in Path().iterdir()] == ["mine"]


def test_clean_up_runs_after_a_time_out_if_the_last_commit_never_comes(site):
    job = site.submit(sh("touch ran", "(two_phase=2)(expiration=0)(file_clean_up=ran)"))
    job.signal(Signal.COMMIT_REQUEST, "commit")
    assert wait_for_end(job).state is State.DONE
    eventually(lambda: not Path("ran").exists())


def test_a_renewed_proxy_reaches_the_running_job(site):
    started, go, user = Pipe("started"), Pipe("go"), site.user()
    script = "cp $X509_USER_PROXY old; echo >started; read x <go; cat $X509_USER_PROXY"
    job = site.submit(sh(script, KEPT), with_proxy(user, timedelta(minutes=5)))
    started.receive()
    GramJob(user, job.contact).renew()
    go.send()
    wait_for_end(job)
    old, new = (
        Credential.from_pem(text.encode()) for text in (Path("old").read_text(), output_of(job))
    )
    assert old.seconds_left < 300 < 3600 < new.seconds_left
    assert old.key.public_key() != new.key.public_key()


def test_a_key_that_a_job_can_read_is_certified_only_once(new_site):
    site = new_site()
    site_users.add_user(site.settings, "bob")
    user = site.user()
    first, again = job_proxy(site, user), job_proxy(site, user)
    assert first.to_pem() == again.to_pem()
    assert proxy.is_limited(first.chain)
    full = job_proxy(site, user, full_proxy=True)
    assert not user.trust.verify(full.chain).limited
    others = [
        job_proxy(site, site.user("bob")),
        job_proxy(site, with_proxy(user, timedelta(hours=1))),
    ]
    certified = [
        c.public_key()
        for c in {c for credential in (first, full, *others) for c in credential.chain}
    ]
    for credential in (first, full, *others):
        assert certified.count(credential.key.public_key()) == 1


def test_key_reuse_can_be_turned_off(new_site):
    site = new_site("key_reuse_seconds = 0")
    assert job_proxy(site).key.public_key() != job_proxy(site).key.public_key()


def test_a_proxy_with_a_path_length_of_one_can_be_delegated(site):
    user = with_proxy(site.user(), info=proxy.cert_info(path_length=1))
    for full_proxy in (False, True):
        assert len(job_proxy(site, user, full_proxy=full_proxy).chain) == len(user.proxy.chain) + 1


def test_a_job_can_be_queried_after_its_proxy_has_expired(new_site):
    site = new_site()
    short_lived = with_proxy(site.user(), timedelta(seconds=4))
    contact = site.submit(sh("echo result", KEPT), short_lived).contact
    eventually(lambda: short_lived.proxy.seconds_left < -1)
    job = GramJob(site.user(), contact)
    assert (job.status().state, output_of(job)) == (State.DONE, "result\n")


def test_job_contacts_use_only_the_ports_in_job_ports(new_site):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site = new_site(f'job_ports = "{port},{port}"')
    site_users.add_user(site.settings, "bob")
    assert site.submit(sh("true")).contact.port == port
    assert refusal(site.submit, sh("true"), site.user("bob"))[0] == 16


def test_expired_jobs_are_deleted_with_their_files_and_credentials(new_site):
    site = new_site("keep_days = 0.00001")
    job = site.submit(sh("echo kept", KEPT))
    assert site.gramway("logs", "-f", job.contact).stdout == "kept\n"

    def is_deleted():
        try:
            job.status()
        except GramError as error:
            return error.code == 156

    eventually(is_deleted)
    assert not list(site.settings.jobs_folder.iterdir())
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        assert store.execute("SELECT count(*) FROM credentials").fetchone() == (0,)
