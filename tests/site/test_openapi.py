"""The REST face, checked against its OpenAPI description by schemathesis."""

import os
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from gatekeeper.faces.rest.paths import SPEC
from support.rsl import sh

SCHEMA = schemathesis.openapi.from_dict(SPEC)
OPERATIONS = [result.ok() for result in SCHEMA.get_all_operations()]
EXAMPLES = int(os.environ.get("GRAMWAY_EXAMPLES", 15))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


def test_the_site_serves_a_valid_openapi_description(site):
    assert site.https().get("/openapi.json").json() == SPEC
    SCHEMA.validate()


@pytest.fixture
def session_and_job_id(site, client):
    """Yield a session and a real job's id, so that requests find a job. The job stays held."""
    Path("0").write_text("a file")
    job = client.submit(sh("true"), hold_state="stage-in")
    with site.https() as session:
        yield session, job.id
    job.clean()


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.label)
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(data=strategies.data())
def test_no_request_causes_a_server_error_and_each_response_matches_its_schema(
    operation, session_and_job_id, data
):
    session, job_id = session_and_job_id
    kinds = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
    case = data.draw(strategies.one_of(kinds))
    if str((case.path_parameters or {}).get("id")).isdigit():
        case.path_parameters["id"] = job_id
    if case.path.endswith("/wait") and case.method == "GET":
        case.query = {**(case.query or {}), "seconds": 0}
    if "follow" in (case.query or {}):  # Following would wait until the job ends.
        case.query["follow"] = "false"
    if case.path.endswith("/release"):
        case.path_parameters["id"] = "0000"
    case.call_and_validate(session.base, session, checks=CHECKS, verify=session.verify, timeout=30)
