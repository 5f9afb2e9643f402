"""The making of a job's folders."""

from pathlib import Path
from types import SimpleNamespace

from jobmanager.runners.preparation import _make_with_parents


def test_a_folder_is_made_although_another_job_makes_its_parent_at_the_same_time():
    def exists_after_the_other_job(path):
        path.mkdir(exist_ok=True)
        return True

    disk = SimpleNamespace(make_folder=Path.mkdir, entry=exists_after_the_other_job)
    _make_with_parents(SimpleNamespace(disk=disk), folder := Path("jobs/1").absolute())
    assert folder.is_dir()
