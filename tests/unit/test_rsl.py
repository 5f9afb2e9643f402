"""The parsing, evaluation and printing of RSL."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rsl.errors import MAX_LENGTH, RslError
from rsl.evaluate import evaluate
from rsl.parser import parse
from rsl.printer import as_json, pretty, unparse
from rsl.source import SourceText
from rsl.tree import Boolean, Concatenation, Literal, Relation, Sequence, Variable
from support.cases import cases


def values_of(text, **symbols):
    """Return the values of the last relation."""
    tree = as_json(evaluate(parse(text), symbols))
    return tree.get("operands", [tree])[-1]["values"]


def error_of(text):
    with pytest.raises(RslError) as raised:
        evaluate(parse(text), {"HOME": "/home/ada"})
    return SourceText("job.rsl", text).locate(raised.value, raised.value.offset)


@pytest.mark.parametrize("case", cases("rsl.jsonl"), ids=lambda case: case["name"])
def test_the_parser_agrees_with_the_globus_library(case):
    if case["ok"]:
        tree = parse(case["rsl"])
        assert as_json(evaluate(tree, case["symbols"])) == case["tree"]
        assert parse(unparse(tree)) == tree
    else:
        with pytest.raises(RslError):
            evaluate(parse(case["rsl"]), case["symbols"])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("&(a=1)\r\n(b=x\r\ny)\r\n", ["x", "y"]),
        ('&(a="x\r\ny")', ["x\r\ny"]),
        ("&(a=$(NOPE fallback) $(SET fallback))", ["fallback", "set"]),
        ("&(a=$(SET $(NOPE)) $(NOPE $(SET)/x)/y)", ["set", "set/x/y"]),
        ("&(rsl_substitution=(V 1)(V 2))(a=$(V))", ["2"]),
        ("&(a=*.txt f?o ~/x)", ["*.txt", "f?o", "~/x"]),
        ('a=x "y"', ["x", "y"]),
        ("&(a=it\u2019s)", ["it\u2019s"]),
        ('&(a="\u201cquoted\u201d")', ["\u201cquoted\u201d"]),
        ("&(a=$(SET)(* gap *)x (p)q)", ["set", "x", ["p"], "q"]),
    ],
)
def test_cases_that_stock_gets_wrong_or_leaves_open_have_the_expected_values(text, values):
    assert values_of(text, SET="set") == values


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "job.rsl:1:1: the request is empty"),
        ("&(a=1)*junk", 'job.rsl:1:7: unexpected "*junk"; put each relation in parentheses'),
        ('&(a=1)"open', "job.rsl:1:7: this quotation is never closed"),
        ("&(a=1)(* open", "job.rsl:1:7: this comment is never closed"),
        ("&(a=1)\r\n  (b=2", 'job.rsl:2:3: this "(" is never closed'),
        ("&(a=1))", 'job.rsl:1:7: this ")" closes nothing'),
        ("(a=1)(b=2)", 'job.rsl:1:1: a request starts with "&"'),
        ("&(a=1)&(b=2)", 'job.rsl:1:7: write "&" only once, before its operands'),
        ("&(a=)", 'job.rsl:1:5: a value is missing; write an empty one as ""'),
        ("&(a=--level=3)", 'job.rsl:1:12: unexpected "="; put a value that contains it in quotes'),
        ("&(a=$HOME)", "job.rsl:1:5: write a variable as $(NAME)"),
        ("&(a=$(ls -l /))", 'job.rsl:1:13: unexpected "/"; write $(NAME) or $(NAME default)'),
        ("&(executable /bin/date)", 'job.rsl:1:14: expected "=" after "executable"'),
        ("# my job\n&(a=1)", 'job.rsl:1:1: unexpected "#"; write a comment as (* text *)'),
        ("&(a=$(HOEM))", 'job.rsl:1:5: undefined variable "HOEM"; did you mean "HOME"?'),
        ("&(a=\u201cx y\u201d)", "job.rsl:1:5: \u201c is a typographic quote"),
        ("&(a=\udc93x\udc94)", "job.rsl:1:5: \u201c is a typographic quote"),
        ('&(a="x\u201d)', "job.rsl:1:5: this quotation is never closed: \u201d is a typographic"),
        ("&(a=1)\u00a0(b=2)", 'job.rsl:1:7: unexpected "\\xa0"'),
        ("&(a=\0)", "job.rsl:1:5: the request contains a NUL"),
    ],
)
def test_an_error_has_a_position_and_a_hint(text, expected):
    assert error_of(text).startswith(expected)


def test_a_request_that_is_too_deep_or_too_long_is_refused():
    assert "nest more than 100 deep" in error_of("&(" * 20_000 + "a=1" + ")" * 20_000)
    assert "longer than 1 MiB" in error_of("&(a=" + "x" * MAX_LENGTH + ")")
    doubling = "".join(f"(V{n + 1} $(V{n})$(V{n}))" for n in range(60))
    assert "substitutions add more" in error_of(f"&(rsl_substitution=(V0 x){doubling})")


def test_the_deepest_request_allowed_is_handled():
    tree = parse("&(a=" + "x#$(N " * 99 + "end" + ")" * 100)
    assert unparse(parse(unparse(tree))) == unparse(tree)
    assert as_json(evaluate(tree, {}))["operands"][0]["values"] == ["x" * 99 + "end"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_may_have_a_bom_and_crlf(tmp_path, encoding):
    path = tmp_path / "job.rsl"
    path.write_bytes("&(a=1)\r\n (b=gr\u00f6\u00dfe)\r\n".encode(encoding))
    assert values_of(SourceText.read(str(path)).text) == ["gr\u00f6\u00dfe"]


def test_bytes_that_are_not_utf8_pass_through(tmp_path):
    path = tmp_path / "job.rsl"
    path.write_bytes(b"&(a=caf\xe9)")
    (value,) = values_of(SourceText.read(str(path)).text)
    assert value.encode(errors="surrogateescape") == b"caf\xe9"


def tuples_of(elements, least=1):
    return st.lists(elements, min_size=least, max_size=3).map(tuple)


words = st.text(" \t\r\n\"'^#$()*=<>!&|+\\aZ_9\u00e9\u201c", max_size=6)
literals = st.builds(Literal, words)
parts = st.recursive(
    literals, lambda inner: st.builds(Variable, inner, st.none() | inner), max_leaves=3
)
values = st.recursive(
    parts | st.builds(Concatenation, tuples_of(parts, 2)),
    lambda inner: st.builds(Sequence, tuples_of(inner)),
    max_leaves=4,
)
operators = st.sampled_from(["=", "!=", "<", "<=", ">", ">="])
requests = st.recursive(
    st.builds(Relation, words, operators, tuples_of(values)),
    lambda inner: st.builds(Boolean, st.sampled_from("&|+"), tuples_of(inner)),
    max_leaves=4,
)


@given(requests)
def test_a_printed_request_parses_to_the_same_tree(request):
    assert parse(unparse(request)) == request
    assert parse(pretty(request)) == request


@given(st.lists(st.sampled_from([*"&|+()=<!\"'^#$* \na", "(a=", "$(", "(*", "*)"])).map("".join))
def test_any_text_parses_or_is_refused_with_a_position(text):
    try:
        tree = parse(text)
    except RslError as error:
        offset = error.offset
    else:
        assert parse(unparse(tree)) == tree
        return
    assert 0 <= offset <= len(text)
