"""Waiting for files to grow."""

import select
import time
from types import SimpleNamespace

from jobmanager.workspace.file_watcher import FileWatcher


def test_the_first_wait_returns_at_once_so_that_no_earlier_write_is_missed(tmp_path):
    deadlines = []

    def wait(descriptors, until):
        deadlines.append(until)
        return select.select(descriptors, [], [], 0)[0]

    growth, link = FileWatcher([tmp_path]), SimpleNamespace(wait=wait)
    growth.wait(link, [], None)
    first_returned_at = time.time()
    growth.wait(link, [], None)
    assert deadlines[0] <= first_returned_at < deadlines[1]
