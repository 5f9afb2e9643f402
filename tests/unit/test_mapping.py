"""The sections for issuers and for the map, the ban list's tokens, and the names of pools."""

from pathlib import Path

import pytest

from gatekeeper.admin.gridmapdir import leases_in
from gatekeeper.admin.state_access import checked_identity
from gatekeeper.auth.account_leases import FILE_NAME, AccountLeases
from gatekeeper.config import settings_file
from gatekeeper.config.mapping import Caller, Targets
from gatekeeper.errors import SiteError
from gsi.gridmap import BanList
from gsi.tokens import identity_of

IAM = 'shared = true\n[issuers.IAM]\nurl = "https://iam.example.org"\n'
CMS = Targets.of([".cms"])
ADA = "https://iam.example.org,ada"


def load(text):
    Path("gramway.toml").write_text(text)
    return settings_file.load(Path())


def entry(text):
    return load(f"{IAM}[[map]]\naccount = 'a'\n{text}").map[0]


@pytest.mark.parametrize(
    ("conditions", "caller", "matches"),
    [
        ("issuer='iam'", Caller(ADA), True),
        ("issuer='iam'", Caller("https://iam.example.org.evil.example,ada"), False),
        ("issuer='iam'", Caller("/CN=Ada"), False),
        ("issuer='iam'", Caller(ADA, groups=("/cms",), is_from_grid=True), False),
        ("issuer='iam'\ngroup='/cms'", Caller(ADA, groups=("/cms",), is_from_grid=True), True),
        ("issuer='iam'\ngroup='/cms'", Caller(ADA, groups=("/cms/uk", "/CMS")), False),
        ("issuer='iam'\nsubject='ada'", Caller(ADA), True),
        ("issuer='iam'\nsubject='Ada'", Caller(ADA), False),
        ("issuer='iam'\nsubject='ada'\nscope='hpc'", Caller(ADA, scopes=("hpc2",)), False),
        ("issuer='iam'\nsubject='ada'\nscope='hpc'", Caller(ADA, scopes=("hpc",)), True),
        ("subject='/cn=ada'", Caller("/CN=Ada"), True),
        ("fqan='/cms/Role=NULL/Capability=NULL'", Caller("/CN=Ada", fqans=("/cms",)), True),
        ("fqan='/cms/Role=pilot'", Caller("/CN=Ada", fqans=("/cms",)), False),
        ("fqan='/cms'", Caller(ADA, groups=("/cms",)), False),
    ],
)
def test_an_entry_matches_if_all_that_it_names_does(conditions, caller, matches):
    assert (entry(conditions).mismatch(caller) == "") == matches


def test_a_reading_token_matches_an_entry_for_creating_only_on_an_existing_job():
    reader, creating = (
        Caller(ADA, scopes=("compute.read",)),
        entry("issuer='iam'\nscope='compute.create'"),
    )
    assert creating.mismatch(reader) == "the caller lacks the scope compute.create"
    assert creating.mismatch(reader.for_existing_job()) == ""
    assert entry("issuer='iam'\nscope='admin'").mismatch(reader.for_existing_job())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[map]]\naccount='a'", ":7: this [[map]] entry needs an issuer, a subject or an fqan"),
        ("[[map]]\ngroup='/cms'\npool='a'", ":7: this [[map]] entry is for tokens"),
        ("[[map]]\nsubject='ada'\npool='a'", "so it needs an issuer"),
        ("[[map]]\nissuer='iam'", "needs either an account or a pool"),
        ("[[map]]\nissuer='iam'\nfqan='/cms'\npool='a'", "use group for tokens"),
        ("[[map]]\nissuer='aim'\npool='a'", ':8: unknown issuer "aim"'),
        ("[[map]]\nissuer='iam'\ngruop='/cms'\npool='a'", ':9: unknown setting "gruop"; did you'),
        ("[[map]]\nissuer='iam'\ngroup=''\npool='a'", ":9: group takes a line of text"),
        ("[[map]]\nissuer='iam'\naccount='.cms'", "with no dot before it"),
        ("[[map]]\nfqan='/cms/*'\npool='a'", "with no wildcard"),
        ("[issuers.b]\nurl='http://iam.example.org'", ':8: url takes the "iss"'),
        ("[issuers.b]\nurl='https://iam.example.org'", "another issuer has this url"),
        ("[issuers.b]\nclient_id='x'", ":7: b has no url"),
        ("[issuers.b]\nurl='https://b'\naudience=[]", "cannot be empty"),
        ("[confined]\n'https://iam.example.org/,ada' = []", "or an issuer's url"),
    ],
)
def test_a_mistake_is_refused_with_its_line(text, message):
    with pytest.raises(SiteError) as refusal:
        load(f"{IAM}[[map]]\nissuer='iam'\npool='cms'\n{text}")
    assert message in str(refusal.value)


def test_an_entry_hides_a_later_one_only_if_it_asks_for_no_more():
    wide, narrow, other = (
        entry(f"issuer='iam'\n{more}") for more in ("", "group='a'", "group='b'")
    )
    assert [wide.covers(narrow), narrow.covers(wide), narrow.covers(other)] == [True, False, False]
    assert not entry("fqan='/a'").covers(narrow)


def test_a_personal_site_has_no_pools_and_an_entry_needs_two_brackets():
    with pytest.raises(SiteError, match="only a shared site can use"):
        load("[[map]]\nfqan='/cms'\npool='cms'")
    with pytest.raises(SiteError, match="in two brackets"):
        load("[map]\nfqan='/cms'\naccount='cms'")


def test_the_default_audience_is_the_site_s_address():
    assert load(f"host = 'Gw.example.org'\n{IAM}").issuers["iam"].audience == (
        "https://gw.example.org:2119",
    )
    assert load(f"port = 443\n{IAM}").issuers["iam"].audience[1] == "https://localhost"


@pytest.mark.parametrize(
    "line", [ADA, f'"{ADA}"', f"  {ADA}  # why\r", f"\u201c{ADA}\u201d", ADA.replace(",", ", ")]
)
def test_the_ban_list_takes_an_issuer_and_a_subject(line):
    Path("bans").write_text(f"{line}\n")
    bans = BanList(Path("bans"))
    assert [name in bans for name in (ADA, f"{ADA}m", ADA.replace("ada", "Ada"))] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("written", ["José L", "Jos%C3%A9%20L", "Jos%c3%a9 L"])
def test_each_spelling_of_a_subject_bans_and_confines_it(written):
    identity, name = identity_of("https://iam.example.org", "José L"), ADA.replace("ada", written)
    settings = load(f'{IAM}[confined]\n"{name}" = []')
    assert (settings.confinement_of(identity), settings.confinement_of(ADA)) == ((), None)
    assert (
        checked_identity(settings, name) == checked_identity(settings, f"iam,{written}") == identity
    )
    for line in (name, f'"{name}" # why'):
        Path("bans").write_text(f"{line}\n")
        assert identity in BanList(Path("bans"))


@pytest.mark.parametrize("line", ['"{}q"x"', '"{}q\\"x" # "why"', '{}q"x', '"{}q%22x", why'])
def test_a_subject_with_a_quote_is_banned_however_its_line_is_quoted(line):
    Path("bans").write_text(line.format("https://iam.example.org,"))
    assert identity_of("https://iam.example.org", 'q"x') in BanList(Path("bans"))


@pytest.mark.parametrize(
    ("account", "pool"),
    [("na001", "na"), ("na62001", "na62"), ("na1", ""), ("nadia01", ""), ("na007", ""), ("na", "")],
)
def test_an_account_is_in_the_longest_pool_that_fits_unless_it_is_mapped_by_name(account, pool):
    assert Targets.of([".na", ".na62", "na007"]).pool_of(account) == pool


def test_leases_are_read_from_a_gridmapdir_and_found_in_any_letter_case():
    (folder := Path("gridmapdir")).mkdir()
    for name in ("cms001", "cms002", "cms003"):
        (folder / name).touch()
    (folder / "%2fo%3dlab%2fcn%3dada%20l%2e").hardlink_to(folder / "cms002")
    (folder / "%2fo%3dlab%2fcn%3dbob:cms:cmsuk").hardlink_to(folder / "cms003")
    AccountLeases(Path()).grant(leases_in(folder))
    leases = AccountLeases(Path())
    assert [
        leases.accounts_of(f"/O=Lab/CN={name}", "cms", CMS) for name in ("Ada L.", "Bob", "Eve")
    ] == [
        ["cms002"],
        ["cms003"],
        [],
    ]


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"format": 2}', "upgrade")])
def test_unreadable_leases_are_never_taken_for_none(text, message):
    Path(FILE_NAME).write_text(text)
    with pytest.raises(SiteError, match=message):
        AccountLeases(Path())


def test_leases_of_format_1_can_be_read():
    Path(FILE_NAME).write_text(
        f'{{"format": 1, "leases": {{"cms001": {{"identity": "{ADA}", "since": 1.5}}}}}}'
    )
    assert AccountLeases(Path()).accounts_of(ADA, "cms", CMS) == ["cms001"]
