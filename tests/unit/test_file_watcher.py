"""Waiting for files to grow."""

import select
import time
from types import SimpleNamespace

from jobmanager.workspace.file_watcher import FileWatcher


def test_a_write_just_before_the_watch_is_not_slept_through(tmp_path):
    deadlines = []

    def wait(descriptors, until):
        deadlines.append(until)
        return select.select(descriptors, [], [], 0)[0]

    growth, link = FileWatcher([tmp_path]), SimpleNamespace(wait=wait)
    growth.wait(link, [], None)
    first_returned_at = time.time()
    growth.wait(link, [], None)
    assert deadlines[0] <= first_returned_at < deadlines[1]
