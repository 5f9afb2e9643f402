"""`gramway admin` on a shared site."""

from pathlib import Path

from gram.states import State
from support.clusters import until
from support.processes import run


def test_only_root_can_administer_a_shared_site(lab):
    with lab.site("script") as site:
        job = site.job("sleep 100")
        until(job, State.ACTIVE)
        for arguments in (["jobs"], ["cancel", str(job.contact)], ["drain"], ["reload"]):
            command = lab.as_ada(
                "gramway", "admin", arguments[0], site.folder, *arguments[1:], stderr=-1
            )
            assert "permission denied" in command.communicate()[1]
        for arguments in (
            ["drain"],
            ["reopen"],
            ["reload"],
            ["backup", "copy"],
            ["cancel", job.contact],
            ["check"],
        ):
            done = run("gramway", "admin", arguments[0], site.folder, *arguments[1:])
            assert done.returncode == 0, done
        assert f"its scheduler replies to {lab.ada.pw_name}" in done.stdout
        assert {path.owner() for path in site.settings.state_folder.iterdir()} == {"gramway"}

        Path("theirs").mkdir()
        Path("theirs/notes").touch()
        text = (file := site.folder / "gramway.toml").read_text()
        file.write_text(f'state_folder = "{Path("theirs").absolute()}"\n{text}')
        assert "holds other files" in run("gramway", "admin", "check", site.folder).stdout
        file.write_text(text)

        lost = site.job("sleep 5")
        until(lost, State.ACTIVE)
        site.stop()
        site.settings.grid_mapfile.write_text("")
        site.start()
        assert (
            "add --abandon" in run("gramway", "admin", "cancel", site.folder, lost.contact).stderr
        )
        assert (
            run("gramway", "admin", "cancel", site.folder, lost.contact, "--abandon").returncode
            == 0
        )
        assert "abandoned" in lost.status().reason
