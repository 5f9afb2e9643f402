"""How a file that a person wrote becomes text."""

from pathlib import Path

import pytest

from common.text import NotText, decode, read_text
from gsi.gridmap import BanList, GridMap
from support.processes import run

TEXT = "first\nsecond: café\n"
UTF_16 = ["utf-16", "utf-16-le", "utf-16-be"]  # only the first has a byte order mark
IDENTITY = "/O=Example/CN=Ada"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_any_line_end_give_the_same_text(encoding, line_end):
    (path := Path("file")).write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf"])
def test_an_empty_file_is_empty_text(data):
    assert decode(data, "file") == ""


@pytest.mark.parametrize("errors", ["strict", "surrogateescape", "replace"])
@pytest.mark.parametrize("encoding", UTF_16)
def test_utf_16_is_named_as_the_cause(encoding, errors):
    with pytest.raises(NotText, match=r"UTF-16.*save it as UTF-8") as raised:
        decode(TEXT.encode(encoding), "file", errors)
    assert raised.value.filename == "file"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_latin_1_is_refused_with_its_line_and_byte(line_end):
    with pytest.raises(NotText, match=r"line 2 has the byte 0xE9.*save it as UTF-8"):
        decode(TEXT.replace("\n", line_end).encode("latin-1"), "file")


def test_a_caller_may_keep_or_replace_bytes_that_are_not_utf_8():
    assert decode(b"caf\xe9\r\n", "file", "surrogateescape") == "caf\udce9\n"
    assert decode(b"caf\xe9\r\n", "file", "replace") == "caf\ufffd\n"


@pytest.mark.parametrize("encoding", UTF_16)
def test_a_grid_mapfile_or_ban_list_in_utf_16_is_an_error_and_not_an_empty_list(encoding):
    (path := Path("list")).write_text(f'"{IDENTITY}" ada\n', encoding)
    with pytest.raises(OSError, match="UTF-16"):
        GridMap(path).accounts(IDENTITY)
    with pytest.raises(OSError, match="UTF-16"):
        assert IDENTITY in BanList(path)


@pytest.mark.parametrize("encoding", UTF_16[:2])
@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("job.rsl", "&(executable=/bin/true)\n", ["rsl", "job.rsl"]),
        ("gramway.toml", "port = 0\n", ["env", "."]),
    ],
)
def test_a_command_names_the_file_that_is_in_utf_16(name, text, arguments, encoding):
    Path(name).write_text(text, encoding)
    done = run("gramway", *arguments)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert [word for word in (name, "UTF-16", "as UTF-8") if word not in done.stderr] == []
