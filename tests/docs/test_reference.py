"""The manual's lists agree with what the code defines."""

import re
import shutil
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest

import gramway
from adapters.service import ContainerSettings, Ssh
from clients.condor import known_commands
from clients.condor.dag import config, syntax
from gass.rules import StagingRules
from gatekeeper.config import (
    application_sections,
    mapping_sections,
    service_sections,
    settings_file,
)
from gram.attributes import ATTRIBUTES
from gram.classad.functions import FUNCTIONS
from gram.job_rules import FACTS
from reference.pages import outdated
from reference.settings import SAMPLE, in_sample
from support.manual import PAGES

TESTS = Path(__file__).parents[1]


def page(name):
    return PAGES[name].read_text()


def test_each_promise_names_a_real_test():
    named = re.findall(r"\| `(\w+/test_\w+\.py)` \| `(\w+)` \|", page("promises.md"))
    assert len(named) > 20
    assert [name for file, name in named if f"def {name}(" not in (TESTS / file).read_text()] == []


def test_each_file_that_the_architecture_names_exists():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page("architecture.md"))
    assert len(named) > 50
    assert [name for name in named if not (TESTS.parent / name).exists()] == []


def test_each_attribute_is_described():
    assert [name for name in ATTRIBUTES if not re.search(f"[`(]{name}[` ]", page("rsl.md"))] == []


def test_the_generated_parts_of_the_manual_are_up_to_date():
    assert list(outdated()) == [], "run make docs"


def test_each_link_has_a_target_and_the_readme_links_to_each_page():
    for path in PAGES.values():
        text = re.sub(r"(?s)```.*?```", "", path.read_text())
        for name, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", text):
            target = path.parent / (name or path.name)
            assert target.exists(), path
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [
                    re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
                ]
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if f"(docs/{name})" not in readme] == ["README.md"]


def test_the_sample_settings_file_has_each_setting():
    names = defaultdict(set)
    for setting in in_sample():
        names[re.sub(r"\.[\w-]+", "", setting.section, count=1)].add(setting.name)
    assert names[""] == {*settings_file.SCALARS}
    assert names["[staging]"] == {field.name for field in fields(StagingRules)} - {
        "guards_own_addresses"
    }
    assert names["[services]"] == {*service_sections.KEYS} - {"ssh", "container"}
    assert names["[services.container]"] == {field.name for field in fields(ContainerSettings)}
    assert names["[services.ssh]"] == {field.name for field in fields(Ssh)} - {"own_login"}
    assert names["[applications]"] == {*application_sections.KEYS}
    assert names["[issuers]"] == {*mapping_sections.ISSUER_CHECKS}
    assert names["[[map]]"] == {*mapping_sections.ENTRY_CHECKS}


def test_the_sample_s_defaults_are_the_real_ones_and_its_examples_load():
    def load_sample(is_selected):
        lines = SAMPLE.read_text().splitlines()
        chosen = (line[1:] for line in lines if re.match(r"#[^# ]", line) and is_selected(line))
        Path("gramway.toml").write_text("\n".join(chosen))
        return settings_file.load(Path())

    def is_needed(line):
        return line.startswith("#[") or line.endswith("required")

    assert load_sample(is_needed) == load_sample(
        lambda line: is_needed(line) or "# default" not in line
    )
    shutil.copy(SAMPLE.with_name("site.rvf"), ".")
    Path("archive.py").touch()
    whole = load_sample(lambda line: not line.startswith(("#fqan", "#pool")))  # They have rivals.
    assert (whole.monitor_port, whole.services["jobmanager-slurm"].launcher) == (9119, "srun")


def test_each_public_name_is_described():
    names = [
        *gramway.__all__,
        *vars(gramway.Adapter),
        *(field.name for field in fields(gramway.BatchJob)),
    ]
    public = [name for name in names if name[0] != "_"]
    pages = page("adapters.md") + page("library.md") + page("staging.md") + page("duroc.md")
    assert [name for name in public if not re.search(rf"\b{name}\b", pages)] == []


def test_the_library_is_described():
    classes = gramway.Site, gramway.Job, gramway.Status, gramway.FileInfo
    names = [name for cls in classes for name in (*vars(cls), *cls.__annotations__)]
    public = [name for name in names + gramway.rsl.__all__ if name[0] != "_"]
    assert [name for name in public if not re.search(rf"[`.]{name}\b", page("library.md"))] == []


def test_each_member_of_storage_and_entry_is_described():
    text = page("staging.md")
    names = [*vars(gramway.Storage), *(field.name for field in fields(gramway.Entry))]
    assert [name for name in names if name[0] != "_" and not re.search(f"[`.]{name}", text)] == []


def test_each_name_of_peers_and_coallocation_is_described():
    names = [*gramway.peers.__all__, *vars(gramway.Coallocation), *gramway.Subjob.__annotations__]
    assert [name for name in names if name[0] != "_" and f"`{name}" not in page("duroc.md")] == []


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("workflows.md", [*known_commands.SUPPORTED, *FUNCTIONS]),
        ("restarts.md", FACTS),
        ("dag.md", [*syntax.FORMS, *syntax.REFUSED, *config._REFUSED]),
    ],
)
def test_each_keyword_of_submit_files_and_dags_is_described(file, names):
    text = page(file).lower()
    assert [name for name in names if not re.search(rf"`{name.lower()}\b", text)] == []
