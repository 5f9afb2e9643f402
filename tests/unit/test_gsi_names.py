"""Subject names, the grid-mapfile and the ban list."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsi import files, gridmap
from gsi.names import one_line
from support.forgery import name

JORG = one_line(
    name(("ORGANIZATION_NAME", "Lab"), ("COMMON_NAME", "J\u00f6rg a/b+c"), ("EMAIL_ADDRESS", "j@x"))
)


def accounts(text, identity=JORG, encoding="utf-8"):
    Path("map").write_bytes(text.encode(encoding))
    return gridmap.GridMap(Path("map")).accounts(identity)


def test_the_one_line_form_escapes_special_characters():
    assert JORG == r"/O=Lab/CN=J\xC3\xB6rg a\/b\+c/emailAddress=j@x"


@pytest.mark.parametrize(
    "spelling",
    [JORG, "/O=Lab/CN=J\u00f6rg a/b+c/Email=j@x", r"/o=LAB/cn=j\xc3\xb6rg a\\/b\\+c/E=j@x"],
)
def test_each_spelling_of_a_name_maps(spelling):
    assert accounts(f'"{spelling}" jorg') == ["jorg"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_grid_mapfile_may_have_a_bom_crlf_comments_and_extra_spaces(encoding):
    text = (
        f'# users\r\n\r\n  "{JORG} "\t jorg , grid01  # since May\r\n/O=Lab/CN=Bo bo\r\n"{JORG}" x'
    )
    assert accounts(text, encoding=encoding) == ["jorg", "grid01", "x"]
    assert accounts(text, "/O=Lab/CN=Bo", encoding) == ["bo"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("\u201c/O=Lab/CN=Al\u201d al", "typographic"),
        ("/O=Lab/CN=Al Smith al", "write it as"),
        ('"/O=Lab/CN=Al"', "write it as"),
        ('"/O=Lab/CN=Al al', "write it as"),
    ],
)
def test_a_bad_line_is_logged_and_the_other_lines_still_count(line, cause, caplog):
    assert accounts(f'{line}\n"{JORG}" jorg') == ["jorg"]
    assert "map:1: line ignored" in caplog.text
    assert cause in caplog.text


values = st.text('aB/+="\\x4 \u00e9', min_size=1, max_size=8).filter(lambda v: v == v.strip())


@given(values, values)
def test_one_value_cannot_imitate_two_fields(first, second):
    two = one_line(name(("COMMON_NAME", first), ("COMMON_NAME", second)))
    one = one_line(name(("COMMON_NAME", f"{first}/CN={second}")))
    assert accounts(gridmap.entry(two, "victim"), two) == ["victim"]
    assert accounts(gridmap.entry(two, "victim"), one) == []


def test_a_file_is_parsed_again_only_when_it_has_changed(monkeypatch):
    monkeypatch.setattr(files, "_SETTLING_SECONDS", -1)
    path, parsed = Path("file"), []
    cache = files.FileCache(lambda path: parsed.append(path.read_text()))
    for text in ["one", None, "three", None]:
        if text:
            path.write_text(text)
        cache.get(path)
    assert parsed == ["one", "three"]


@pytest.mark.parametrize(
    "before",
    [b"", b"# J\xf6rg", *('"/CN=a" a\r\n'.encode(codec) for codec in ("utf-8", "utf-8-sig"))],
)
def test_adding_an_entry_leaves_the_rest_of_the_file_alone(before):
    Path("real").write_bytes(before), Path("map").symlink_to("real")
    gridmap.append(Path("map"), JORG, "jorg")
    assert Path("real").read_bytes().startswith(before)
    assert gridmap.GridMap(Path("real")).accounts(JORG) == ["jorg"]


@pytest.mark.parametrize(
    "line", ["{}", ' "{}" ', '"{}" account # left', "\u201c{}\u201d", "'{}'", "{}  # since May"]
)
def test_each_way_to_write_a_ban_counts(line):
    bans = gridmap.BanList(Path("bans"))
    assert JORG not in bans
    Path("bans").write_bytes(
        f"# banned\r\n\r\n{line.format(JORG.upper())}".replace("\\X", "\\x").encode("utf-8-sig")
    )
    assert (JORG in bans, "/O=Lab/CN=Bo" in bans) == (True, False)


def test_a_name_that_is_not_utf_8_is_logged(caplog):
    assert accounts('"/O=Lab/CN=J\u00f6rg" jorg', "/O=Lab/CN=J\u00f6rg", "latin-1") == []
    assert "map:1: this name cannot match; save the file as UTF-8" in caplog.text
