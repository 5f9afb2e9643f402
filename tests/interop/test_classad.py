"""ClassAd expressions, against HTCondor's own `classad_eval`."""

import math
import random
import re

import pytest

from gram.classad.functions import FUNCTIONS
from gram.classad.values import ERROR, UNDEFINED
from support.classads import ATOMS, MY, SIGNS, TARGET, evaluate_text

ARITIES = {"strcmp": 2, "stricmp": 2, "substr": 2, "regexp": 2, "strcat": 3, "ifThenElse": 3}
ARITIES |= {"stringlistmember": 2, "stringlistimember": 2}


def random_expression(rng, depth):
    """Return a random expression that nests at most `depth` deep."""

    def part():
        return random_expression(rng, depth - 1)

    def items():
        return "{" + ", ".join(rng.sample(ATOMS, rng.randrange(4))) + "}"

    match rng.randrange(11) if depth else 0:
        case 0 | 1:
            return rng.choice(ATOMS)
        case 2:
            return f"({part()})"
        case 3:
            return f"{rng.choice('!-+~')} {part()}"
        case 4:
            return f"({part()} ? {part()} : {part()})"
        case 5 | 6:
            name = rng.choice(sorted({*FUNCTIONS, "ifThenElse"} - {"time"}))
            special = {"member": f"{part()}, {items()}", "min": items(), "max": items()}
            usual = ", ".join(part() for _ in range(ARITIES.get(name, 1)))
            return f"{name}({special.get(name, usual)})"
        case 7:
            return f"({part()}) {rng.choice(['<<', '>>', '>>>'])} {rng.randrange(1, 64)}"
    return f"{part()} {rng.choice(SIGNS)} {part()}"


def agrees(value, printed):
    if isinstance(value, float):
        number = re.sub(r'real\("(.*)"\)', r"\1", printed)
        is_real = number != printed or "." in printed
        return is_real and (value == pytest.approx(float(number)) or math.isnan(value))
    names = {UNDEFINED: "undefined", ERROR: "error"}
    return printed == (
        f'"{value}"' if isinstance(value, str) else names.get(value, str(value).lower())
    )


def test_generated_expressions_agree_with_htcondor(lab, tmp_path):
    rng = random.Random(9)
    texts = [f"({random_expression(rng, depth)})" for depth in (1, 2, 3) for _ in range(2000)]
    (my := tmp_path / "my").write_text(";".join(map("=".join, MY.items())))
    pairs = (f"{name}={value!r}".replace("'", '"') for name, value in TARGET.items())
    (target := tmp_path / "target").write_text(";".join(pairs))
    printed = lab.condor.run("classad_eval", "-quiet", "-file", my, "-target-file", target, *texts)
    results = list(zip(texts, map(evaluate_text, texts), printed.splitlines(), strict=True))
    assert [result for result in results if not agrees(*result[1:])] == []
    kinds = {value if value in (ERROR, UNDEFINED) else type(value) for _, value, _ in results}
    assert kinds == {ERROR, UNDEFINED, bool, int, float, str}
