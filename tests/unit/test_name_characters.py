"""Which characters count as ordinary text in names and labels, and which stay refused."""

import re
import sys
import unicodedata

import pytest

from adapters.batch_systems import condor
from duroc.request import split
from gatekeeper.config import values
from gram import messages
from gram.errors import GramError
from gram.locations import parse_url
from rsl.errors import is_plain_text, printable, quoted
from rsl.parser import parse
from support.fakes import Replay
from support.rsl import q
from support.texts import ALL_ORDINARY, ORDINARY

CONTROLS = "\n\t\x1b\x7f\x85\x9b\u2028\u2029\u202e\u2067\udcff"


def test_every_control_character_line_break_and_override_is_escaped():
    overrides = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for char in map(chr, range(sys.maxunicode + 1)):
        is_control = unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
        if is_control or unicodedata.bidirectional(char) in overrides:
            assert not is_plain_text(f"a{char}")
            assert printable(f"\u00a0{char}") == f"\u00a0{ascii(char)[1:-1]}"


def test_a_quotation_in_a_message_still_shows_invisible_characters():
    assert quoted("a\u00a0b\u200c") == r'"a\xa0b\u200c"'


@pytest.mark.parametrize(
    "read",
    [
        lambda text: values.text(text),
        lambda text: parse_url(f"ftp://ada:{text}@localhost/a").password,
        lambda text: condor._quoted(text).strip("'"),
        lambda text: str(messages.refusal(1, messages.explanation(text))),
        lambda text: split(parse(f"+(&(executable=a)(label={q(text)}))")).subjobs[0].terms.label,
    ],
    ids=["setting", "password", "folder", "explanation", "label"],
)
def test_settings_passwords_and_labels_accept_ordinary_characters(read):
    assert read(ALL_ORDINARY.replace(" ", "")) == ALL_ORDINARY.replace(" ", "")


@pytest.mark.parametrize("character", CONTROLS, ids=ascii)
def test_a_name_with_a_control_character_is_refused(character):
    with pytest.raises(GramError, match="has a control character"):
        Replay("slurm").job(f'(name="a{character}b")')


@pytest.mark.parametrize("text", ORDINARY, ids=ascii)
def test_only_plain_words_reach_a_scheduler_s_directives(text):
    job = Replay("slurm", directives=("--comment={name}",)).job(f'(name="a{text}")')
    assert re.fullmatch(r"a[\w.+-]+", job.name, re.ASCII)
    assert job.directives == (f"#SBATCH --comment={job.name}",)
