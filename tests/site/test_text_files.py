"""A file that is not UTF-8 text gets a message with the cause, and never grants access."""

import re
from pathlib import Path

import pytest

from support.gram import refusal
from support.processes import run
from support.rsl import sh


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["grid-mapfile", "ban-list"])
def test_all_users_are_refused_while_the_grid_mapfile_or_ban_list_is_in_utf_16(
    new_site, name, encoding
):
    site = new_site()
    path = site.folder / name
    path.touch()
    path.write_text(text := path.read_text() + '"/O=Other/CN=One" nobody\n')
    assert site.finish(sh("true")).exit_code == 0

    path.write_text(text, encoding)
    refusal(site.submit, sh("touch ran"))
    assert site.gramway("submit", "/bin/true").returncode != 0
    checked = run("gramway", "admin", "check", site.folder)
    assert checked.returncode != 0
    for report in (checked.stdout, site.log.read_text()):
        assert re.search(f"{name.replace('-', '[- ]')}.*UTF-16", report), report

    path.write_text(text)
    assert (site.finish(sh("true")).exit_code, Path("ran").exists()) == (0, False)


def test_settings_in_utf_16_are_refused_and_the_old_ones_stay(new_site):
    site = new_site()
    path = site.folder / "gramway.toml"
    path.write_text(path.read_text(), "utf-16")
    done = run("gramway", "admin", "reload", site.folder)
    assert (done.returncode != 0, "UTF-16" in done.stderr) == (True, True)
    assert site.finish(sh("true")).exit_code == 0
    site.stop()
    done = run("gramway", "serve", site.folder, timeout=30)
    assert (done.returncode != 0, "UTF-16" in done.stderr) == (True, True)
