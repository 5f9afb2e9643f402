"""The rules of staging, URLs and directory listings."""

import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gass import dav
from gass.errors import TransferError
from gass.rules import StagingRules
from gass.schemes.ftp import FtpStorage
from gass.schemes.ftp_listing import read_long_line, read_mlst_line
from gass.storage import Entry
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gram.locations import Url, encode_path, parse_url, unmasked_text


@pytest.mark.parametrize(
    ("rules", "host", "address", "is_allowed"),
    [
        ({"hosts": ["*.example.org"]}, "A.Example.org.", "10.0.0.1", True),
        ({"hosts": ["*.example.org"]}, "example.org.evil.test", None, False),
        ({"hosts": ["10.0.0.0/8"]}, "store", None, True),  # the address is not known yet
        ({"hosts": ["10.0.0.0/8"]}, "store", "10.0.0.1", True),
        ({"hosts": ["10.0.0.0/8"]}, "store", "11.0.0.1", False),
        ({"hosts": ["store"], "denied_hosts": ["10.0.0.0/8"]}, "store", "10.0.0.1", False),
        ({"denied_hosts": ["127.0.0.0/8"]}, "::ffff:127.0.0.1", None, False),
        ({"denied_hosts": ["127.0.0.0/8"]}, "0", "0.0.0.0", False),
        ({"denied_hosts": ["10.0.0.0/8"]}, "known-to-a-proxy", "", False),
        ({"hosts": ["10.0.0.0/8"]}, "known-to-a-proxy", "", False),
        ({}, "known-to-a-proxy", "", True),
        ({}, "innocent", "169.254.0.7", False),
    ],
)
def test_the_staging_rules_allow_only_the_right_hosts(rules, host, address, is_allowed):
    try:
        StagingRules(**rules).check(Url(host, 443, "/"), address)
    except TransferError:
        assert not is_allowed
    else:
        assert is_allowed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('schemes = ["gridftp"]', 'did you mean "gsiftp"'),
        ('hosts = ["store:443"]', "with no port"),
        ('hosts = ["10.*"]', "10.1.0.0/16"),
        ("transfers_at_once = 0", "from 1 to 64"),
        ('plugins = { s3 = "absent.py" }', "correct the path"),
        ('plugins = { https = "gramway.toml" }', "a unique name"),
        ('plugins = { s3 = "/etc/passwd" }', "cannot be loaded"),
        ("retries = 3", "unknown setting"),
    ],
)
def test_bad_settings_are_named_with_their_line(line, message):
    Path("gramway.toml").write_text(f"port = 1\n[staging]\n{line}\n")
    with pytest.raises(SiteError, match=f"toml:3: .*{re.escape(message)}"):
        settings_file.load(Path())


@given(
    st.binary(max_size=20).map(os.fsdecode).filter(lambda name: "\0" not in name), st.text("a@:/% ")
)
def test_any_name_is_unchanged_after_a_url_is_written_and_parsed(name, password):
    for scheme in ("https", "sftp"):
        url = Url("h", 1, encode_path(f"/{name}"), scheme, "ada", password)
        parsed = parse_url(unmasked_text(url))
        assert (parsed.path, parsed.password) == (f"/{name}", password)


@given(st.text(max_size=80), st.binary(max_size=80))
def test_no_listing_makes_a_parser_crash(line, data):
    read_mlst_line(line), read_mlst_line(f"type=file;size={line};modify={line};unix.mode={line}; a")
    assert read_mlst_line("type=OS.unix=slink:/x/subdir; a") == ("a", None)
    with pytest.raises(ValueError):  # noqa: PT011
        read_long_line(f"?{line}")
    with pytest.raises(TransferError):
        dav.read_listing("/", [b"<" + data + b"<"])


def test_an_ftp_listing_may_name_its_own_folder_by_path(monkeypatch):
    """RFC 3659 allows this, though none of the real servers in these tests does it."""
    lines = ["Type=cdir; /pub/d", "Type=cdir; d", "Type=pdir; /pub", "Type=file;Size=1; a"]
    monkeypatch.setattr(FtpStorage, "stat", lambda *_: Entry(is_folder=True))
    monkeypatch.setattr(FtpStorage, "_lines", lambda *_: lines)
    (ftp := FtpStorage())._features = "MLST"
    assert list(ftp.list(parse_url("ftp://localhost/pub/d/"))) == ["a"]
