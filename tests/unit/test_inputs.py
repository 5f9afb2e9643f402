"""The parts that keep a job's input and placement as they were requested."""

import json
import pickle
from pathlib import Path

import pytest

from clients.condor.dag.journal import DagJournal, records_in
from clients.jobs.private_keys import holds_key
from gram.contacts import ServiceContact
from gram.errors import NotSubmitted
from gsi.credential import key_pem, new_key
from support.fakes import Replay

KEY = key_pem(new_key()).decode()


def test_a_dag_journal_of_format_1_can_be_read_and_updated():
    plan = {
        "directory": "/d",
        "stdout": "/d/o",
        "stderr": None,
        "log": None,
        "files": None,
        "remaps": {},
        "inputs": {"i": 1},
        "is_listed": False,
        "cluster": 4,
        "process": 0,
        "submitted_at": 1.0,
    }
    job = {"key": "k", "site": "s", "rsl": "&(a=b)", "homecoming": plan, "contact": None}
    lines = [{"format": 1, "relay": "r"}, {"node": "A", "jobs": [job]}]
    (path := Path("journal")).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    with DagJournal(path) as journal:
        journal.update("A", index=0, job={"contact": "c"})
    (job,) = records_in(path)["A"].jobs
    outputs = job["outputs"]
    assert (outputs["names"], outputs["folders"], outputs["stdout"]) == (["./"], False, "/d/o")
    assert (job["contact"], job["inputs"], outputs["cluster"]) == ("c", None, 4)


def test_one_process_has_all_its_cpus_on_one_host():
    slurm = Replay("slurm")
    assert "--ntasks=6 --nodes=1 " in slurm.command_line("(count=6)(job_type=single)")
    assert "--nodes=2 " in slurm.command_line("(count=6)(job_type=single)(host_count=2)")
    assert "--nodes" not in slurm.command_line("(count=6)")
    assert "span[hosts=1]" in Replay("lsf").command_line("(count=6)(job_type=single)")
    assert "select=1:ncpus=6" in Replay("openpbs").command_line("(count=6)(job_type=single)")


@pytest.mark.parametrize(
    ("text", "is_key"),
    [
        (KEY, True),
        (KEY.replace("\n", "\r\n"), True),
        (json.dumps({"private_key": KEY}), True),
        (KEY.replace("-\n", "-\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n", 1), True),
        (
            'START = b"-----BEGIN OPENSSH PRIVATE KEY-----"\nEND = b"-----END PRIVATE KEY-----"',
            False,
        ),
        ("-----BEGIN RSA PRIVATE KEY-----\n...\n-----END RSA PRIVATE KEY-----\n", False),
    ],
    ids=["plain", "CRLF", "JSON", "encrypted", "source", "example"],
)
def test_a_private_key_is_distinguished_from_a_mention_of_one(text, is_key):
    Path("file").write_text(text)
    assert holds_key(Path("file")) is is_key


def test_another_service_of_a_contact_keeps_its_account():
    contact = ServiceContact.parse("site/jobmanager@ada")
    assert contact.with_service("jobmanager-slurm").service == "jobmanager-slurm@ada"
    assert contact.with_service("jobmanager@bob").service == "jobmanager@bob"


def test_an_error_keeps_its_fields_when_it_is_pickled():
    copy = pickle.loads(pickle.dumps(NotSubmitted(3, "full", 7)))
    assert (type(copy), copy.code, str(copy), copy.offset) == (NotSubmitted, 3, "full", 7)
