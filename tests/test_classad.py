"""ClassAd expressions, against HTCondor's own `classad_eval`."""

import math
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clients.condor.classad.evaluation import evaluate
from clients.condor.classad.functions import FUNCTIONS
from clients.condor.classad.syntax import MAX_DEPTH, MAX_LENGTH, parse
from clients.condor.classad.values import ERROR, UNDEFINED

MY = {"ImageSize": "2000", "Owner": '"ada"', "Twice": "ImageSize * 2", "Memory": "7"}
TARGET = {"Memory": 4096, "OpSys": "LINUX", "LoadAvg": 0.25, "HasJava": True}
ATOMS = [
    *("0", "1", "2", "3", "7", "64", "4096", "0.0", "0.5", "2.5", "1e3", "9223372036854775807"),
    *('""', '"a"', '"A"', '"linux"', '"LINUX"', '"a,b"', '"_"', '"12"', '"2.5x"'),
    *("true", "FALSE", "Undefined", "error", "Memory", "TARGET.Memory", "MY.memory", "opsys"),
    *("my.OpSys", "target.Owner", "Twice", "LoadAvg", "HasJava", "Nothing", "Owner"),
]
SIGNS = "|| && || && == != =?= =!= is isnt < <= > >= + - * / % & | ^ ?:".split()  # noqa: SIM905
ARITIES = {"strcmp": 2, "stricmp": 2, "substr": 2, "regexp": 2, "strcat": 3, "ifThenElse": 3}
ARITIES |= {"stringlistmember": 2, "stringlistimember": 2}


def generated(chance, depth):
    def part():
        return generated(chance, depth - 1)

    def items():
        return "{" + ", ".join(chance.sample(ATOMS, chance.randrange(4))) + "}"

    match chance.randrange(11) if depth else 0:
        case 0 | 1:
            return chance.choice(ATOMS)
        case 2:
            return f"({part()})"
        case 3:
            return f"{chance.choice('!-+~')} {part()}"
        case 4:
            return f"({part()} ? {part()} : {part()})"
        case 5 | 6:
            name = chance.choice(sorted({*FUNCTIONS, "ifThenElse"} - {"time"}))
            special = {"member": f"{part()}, {items()}", "min": items(), "max": items()}
            usual = ", ".join(part() for _ in range(ARITIES.get(name, 1)))
            return f"{name}({special.get(name, usual)})"
        case 7:
            return f"({part()}) {chance.choice(['<<', '>>', '>>>'])} {chance.randrange(1, 64)}"
    return f"{part()} {chance.choice(SIGNS)} {part()}"


def ours(text):
    my = {name.lower(): parse(value) for name, value in MY.items()}
    return evaluate(parse(text), my, {name.lower(): value for name, value in TARGET.items()})


def agrees(value, printed):
    if isinstance(value, float):
        number = re.sub(r'real\("(.*)"\)', r"\1", printed)
        is_real = number != printed or "." in printed
        return is_real and (value == pytest.approx(float(number)) or math.isnan(value))
    words = {UNDEFINED: "undefined", ERROR: "error"}
    return printed == (
        f'"{value}"' if isinstance(value, str) else words.get(value, str(value).lower())
    )


def test_generated_expressions_agree_with_htcondor(lab, tmp_path):
    chance = random.Random(9)
    texts = [f"({generated(chance, depth)})" for depth in (1, 2, 3) for _ in range(2000)]
    (my := tmp_path / "my").write_text(";".join(map("=".join, MY.items())))
    pairs = (f"{name}={value!r}".replace("'", '"') for name, value in TARGET.items())
    (target := tmp_path / "target").write_text(";".join(pairs))
    answers = lab.condor.run("classad_eval", "-quiet", "-file", my, "-target-file", target, *texts)
    results = list(zip(texts, map(ours, texts), answers.splitlines(), strict=True))
    assert [each for each in results if not agrees(*each[1:])] == []
    kinds = {value if value in (ERROR, UNDEFINED) else type(value) for _, value, _ in results}
    assert kinds == {ERROR, UNDEFINED, bool, int, float, str}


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
def test_values(text, value):
    assert ours(text) is value


def test_attributes_that_name_each_other_end():
    assert evaluate(parse("a"), {"a": parse("b"), "b": parse("a + 1")}) is ERROR
    doubling = {f"a{n}": parse(f"a{n - 1} + a{n - 1}") for n in range(1, 61)}
    assert evaluate(parse("a60"), doubling, {"a0": 1}) == 1 << 60
    texts = {f"a{n}": parse(f"strcat(a{n - 1}, a{n - 1})") for n in range(1, 61)}
    assert evaluate(parse("a60"), texts, {"a0": "x"}) is ERROR


@pytest.mark.parametrize(
    ("text", "words"),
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
def test_faults(text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        parse(text)


@given(st.lists(st.sampled_from([*ATOMS, *SIGNS, *FUNCTIONS, *'(){},?:!"\\.']), max_size=12))
def test_any_text_has_a_value_or_a_named_fault(words):
    try:
        value = ours(" ".join(words))
    except ValueError as error:
        assert "; " in str(error)  # noqa: PT017
    else:
        assert value in (ERROR, UNDEFINED) or isinstance(value, int | float | str | tuple)
