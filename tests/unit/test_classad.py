"""ClassAd expressions."""

import re
import signal
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gram.classad.evaluation import evaluate
from gram.classad.functions import FUNCTIONS
from gram.classad.syntax import MAX_DEPTH, MAX_LENGTH, parse
from gram.classad.values import ERROR, UNDEFINED
from support.classads import ATOMS, SIGNS, evaluate_text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('TARGET.Memory >= 32 && OpSys == "linux"', True),
        ("Nothing >= 32", UNDEFINED),
        ("Nothing >= 32 && false", False),
        ("Nothing >= 32 || true", True),
        ("Nothing =?= undefined", True),
        ('OpSys =?= "linux"', False),
        ("OpSys > 3", ERROR),
        ('regexp("^li.*x$", OpSys, "i")', True),
        (r'"C:\new" == "c:\NEW"', True),
        (r'size("a\"b")', 3),
        ("CurrentTime > 1700000000", True),
        (" || ".join(["false"] * 5000), False),
        ("(" * MAX_DEPTH + "1" + ")" * MAX_DEPTH, 1),
    ],
)
def test_an_expression_has_the_expected_value(text, value):
    assert evaluate_text(text) is value


def test_evaluation_ends_for_circular_or_doubling_attributes():
    assert evaluate(parse("a"), {"a": parse("b"), "b": parse("a + 1")}) is ERROR
    doubling = {f"a{n}": parse(f"a{n - 1} + a{n - 1}") for n in range(1, 61)}
    assert evaluate(parse("a60"), doubling, {"a0": 1}) == 1 << 60
    texts = {f"a{n}": parse(f"strcat(a{n - 1}, a{n - 1})") for n in range(1, 61)}
    assert evaluate(parse("a60"), texts, {"a0": "x"}) is ERROR


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('OpSys = "LINUX"', 'write "==" to compare'),
        ("Memory >=", "at its end"),
        ("Memory >= 4GB", 'at "4GB"'),
        ("regex(a, b)", 'did you mean "regexp"'),
        ("9" * 5000, "too large"),
        ("(" * 33 + "1" + ")" * 33, "nests deeper"),
        ("!" * 9000 + "1", "nests deeper"),
        ("1" + "+1" * MAX_LENGTH, "longer than 64 KiB"),
    ],
)
def test_an_invalid_expression_gets_a_specific_error(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse(text)


@given(st.lists(st.sampled_from([*ATOMS, *SIGNS, *FUNCTIONS, *'(){},?:!"\\.']), max_size=12))
def test_any_text_has_a_value_or_an_error_with_a_hint(tokens):
    try:
        value = evaluate_text(" ".join(tokens))
    except ValueError as error:
        assert "; " in str(error)  # noqa: PT017
    else:
        assert value in (ERROR, UNDEFINED) or isinstance(value, int | float | str | tuple)


def test_a_search_that_would_never_end_is_an_error():
    assert evaluate_text(f'regexp("(a+)+$", "{"a" * 60}!")') is ERROR
    assert evaluate_text('regexp("(a+)+$", "aaa")') is True
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL


def test_a_text_that_is_too_long_is_never_built():
    tree, machine = parse(f"strcat({', '.join('a' * 100)})"), {"a": "x" * (1 << 20)}
    tracemalloc.start()
    try:
        assert evaluate(tree, {}, machine) is ERROR
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
