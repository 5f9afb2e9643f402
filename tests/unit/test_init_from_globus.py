"""`gramway init --from-globus`."""

from pathlib import Path

import pytest

from gatekeeper.admin.globus_settings import variables_in


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("export A=1 B='2 3' # c", {"A": "1", "B": "2 3"}),
        ("a=x#y; export a", {"A": "x#y"}),
        ('a = "1"\nb= 2\nc=', {"A": "1", "B": "2"}),
        (
            "A=/opt\nB=\"${A}/b\" C=$B D='$A'",
            {"A": "/opt", "B": "/opt/b", "C": "/opt/b", "D": "$A"},
        ),
        *[
            (line, None)
            for line in (". other", "[ -d x ] && A=1", "A=$B", "A=`b`", "A=$(b)", "A=b c")
        ],
    ],
)
def test_a_shell_line_is_either_imported_or_listed_as_skipped(text, variables):
    Path("file").write_text(text)
    listed = []
    assert variables_in(Path("file"), listed.append) == (variables or {})
    assert len(listed) == (variables is None)


@pytest.mark.parametrize(
    "block",
    [
        "if [ -f x ]; then\nif y; then echo fi; fi\nA=2\nfi",
        "for x in y\ndo\nA=2\ndone",
        "case $x in\ny)\nA=2\n;;\nesac",
        "f() {\nA=2\n}",
        "(\nA=2\n)",
        "[ -f x ] &&\nA=2",
        "[ -f x ] && \\\nA=2",
        "cat <<'END'\nA=2\nEND",
        "echo 'x\nA=2\n'",
    ],
)
def test_an_assignment_in_a_block_is_listed_and_not_imported(block):
    Path("file").write_text(f'A=1\n{block}\nB="x\ny" \\\n C=3\n')
    listed = []
    assert variables_in(Path("file"), listed.append) == {"A": "1", "B": "x\ny", "C": "3"}
    assert (listed[0].startswith("file:2: "), "A=2" in "".join(listed)) == (True, True)
