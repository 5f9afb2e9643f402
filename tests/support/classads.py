"""The ClassAds and the parts of expressions that the ClassAd tests share."""

from gram.classad.evaluation import evaluate
from gram.classad.syntax import parse

MY = {"ImageSize": "2000", "Owner": '"ada"', "Twice": "ImageSize * 2", "Memory": "7"}
TARGET = {"Memory": 4096, "OpSys": "LINUX", "LoadAvg": 0.25, "HasJava": True}
ATOMS = [
    *("0", "1", "2", "3", "7", "64", "4096", "0.0", "0.5", "2.5", "1e3", "9223372036854775807"),
    *('""', '"a"', '"A"', '"linux"', '"LINUX"', '"a,b"', '"_"', '"12"', '"2.5x"'),
    *("true", "FALSE", "Undefined", "error", "Memory", "TARGET.Memory", "MY.memory", "opsys"),
    *("my.OpSys", "target.Owner", "Twice", "LoadAvg", "HasJava", "Nothing", "Owner"),
]
SIGNS = "|| && || && == != =?= =!= is isnt < <= > >= + - * / % & | ^ ?:".split()  # noqa: SIM905


def evaluate_text(text):
    """Return the expression's value, with the ads MY and TARGET."""
    my = {name.lower(): parse(value) for name, value in MY.items()}
    return evaluate(parse(text), my, {name.lower(): value for name, value in TARGET.items()})
