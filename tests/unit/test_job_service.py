"""The job service checks and audits each operation itself, whichever face calls it."""

import inspect
import json
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from gatekeeper.auth.audit import AuditEntry, AuditLog
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.rights import ALL_RIGHTS, Right
from gatekeeper.config.mapping import Caller
from gatekeeper.jobs.guard import Guard
from gatekeeper.jobs.service import JobService
from gram.errors import Code, GramError
from jobmanager.model.job import Job
from jobmanager.model.record import JobSpec

TEXTS = dict.fromkeys(["contact", "account", "service", "adapter", "home", "folder", "cache"], "x")
ADAS_JOB = Job(id=7, spec=JobSpec(identity="/CN=Ada", **TEXTS))
OPERATIONS = [name for name, _ in inspect.getmembers(JobService, callable) if name[0] != "_"]
NEED_NO_JOB = {"submit", "list_jobs", "list_cache", "cancel_many"}


def refusal_of(operation, identity, rights):
    """Call an operation on a service that has only a guard. Return its error and audit lines."""
    store = SimpleNamespace(job=lambda _: ADAS_JOB, latest=0)
    guard = Guard(None, store, None, None, AuditLog(Path("audit")))
    parts = {field.name: None for field in fields(JobService) if field.init}
    service = JobService(**parts | {"reactor": Clock(), "store": store, "guard": guard})
    principal = Principal(
        Caller(identity), frozenset(rights), None, AuditEntry("127.0.0.1", identity)
    )
    method, failures = getattr(service, operation), []
    parameters = list(inspect.signature(method).parameters.values())[1:]
    arguments = [ADAS_JOB.id for parameter in parameters if "*" not in str(parameter)]
    Deferred.fromCoroutine(method(principal, *arguments)).addErrback(failures.append)
    with pytest.raises(GramError) as raised:
        failures[0].raiseException()
    lines = map(json.loads, Path("audit").read_text().splitlines())
    return raised.value, [(line["decision"], line["identity"]) for line in lines]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_principal_with_no_rights_can_do_nothing(operation):
    error, audited = refusal_of(operation, "/CN=Ada", ())
    assert ("your token needs" in str(error), audited) == (True, [("deny", "/CN=Ada")])


@pytest.mark.parametrize("operation", sorted(set(OPERATIONS) - NEED_NO_JOB))
def test_no_right_gives_access_to_another_owner_s_job(operation):
    error, audited = refusal_of(operation, "/CN=Bob", ALL_RIGHTS)
    assert (error.code, audited) == (Code.NOT_THE_OWNER, [("deny", "/CN=Bob")])


@pytest.mark.parametrize("lacking", [Right.CANCEL, Right.FOLLOW])
def test_cancelling_all_jobs_needs_the_rights_to_cancel_and_to_list(lacking):
    error, _ = refusal_of("cancel_many", "/CN=Ada", ALL_RIGHTS - {lacking})
    assert lacking.words in str(error)


def test_a_bug_is_reported_to_the_client_and_logged(caplog):
    error, _ = refusal_of("original_request", "/CN=Ada", ALL_RIGHTS)  # Most parts are None here.
    assert (error.code, "AttributeError" in caplog.text) == (Code.SITE_FAULT, True)


def test_an_operation_that_meets_an_unexpected_error_is_not_audited_as_allowed():
    with pytest.raises(KeyError), AuditLog(Path("audit")).recording(AuditEntry("127.0.0.1")):
        raise KeyError
    line = json.loads(Path("audit").read_text())
    assert (line["decision"], line["code"]) == ("deny", Code.SITE_FAULT)
