import ast
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ckpt_fix.engine.fix import After, Before, Place, Replace, ReplaceEvery
from megatron_ckpt_fix.engine.rewrite import Source, Splice, rewrite, split_lines

PLACE = Place("toy.module", "f")
ANCHOR = "target = call(1, 'x')"
SPELLINGS = [
    [ANCHOR],
    ['target=call( 1,"x" )  # é, a comment'],
    ["target = call(", "    1,", "    'x',", ")"],
    ["target = \\", "  (call)(0x1, r'x')"],
]
NEIGHBOURS = [
    ["other = call(1, 'x')"],
    ["target = call(1.0, 'x')"],
    ["target = call(True, 'x')"],
    [f"# {ANCHOR}"],
    [""],
    ["\f"],
    ["text = '\u2028é'"],
    ['text = """', ANCHOR, '# end"""'],
]
NESTS = ["if a:", "for b in c:", "with d:", "while e:"]


@st.composite
def modules(draw):
    """A function that holds the anchor once, and the same function with `SPOT` in its place."""
    unit = draw(st.sampled_from(["  ", "    ", "\t"]))
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    headers = ["def f():", *draw(st.lists(st.sampled_from(NESTS), max_size=3))]
    above, below = (
        [*itertools.chain(*draw(st.lists(st.sampled_from(NEIGHBOURS), max_size=3)))] for _ in "ab"
    )
    start, end = draw(st.sampled_from(["", "\ufeff"])), draw(st.sampled_from(["", newline]))

    def text(middle):
        lines = [unit * depth + header for depth, header in enumerate(headers)]
        lines += [unit * len(headers) + line for line in (*above, *middle, *below)]
        return start + newline.join(lines) + end

    return text(draw(st.sampled_from(SPELLINGS))), text(["SPOT"]), newline


def changed(text, *changes):
    source = Source(text)
    return rewrite(text, [splice for change in changes for splice in source.splices_for(change)])


def canonical(text):
    return ast.unparse(ast.parse(text.removeprefix("\ufeff")))


def flat(text):
    return [line.strip() for line in canonical(text).split("\n")]


@given(modules(), st.sampled_from([Before, After, Replace]))
def test_only_the_anchor_changes_in_the_syntax_tree(module, kind):
    text, skeleton, _ = module
    wanted = {Before: f"new(); {ANCHOR}", After: f"{ANCHOR}; new()", Replace: "new()"}[kind]
    result = changed(text, kind(PLACE, ANCHOR, "new()"))
    assert canonical(result) == canonical(skeleton.replace("SPOT", wanted))


@given(modules(), st.sampled_from([Before, After]))
def test_an_insertion_keeps_every_other_byte(module, kind):
    text, _, newline = module
    lines = split_lines(changed(text, kind(PLACE, ANCHOR, "if new:\n    new()")))
    added = [line for line in lines if "new" in line]
    assert len(added) == 2 and added[0].endswith(f"if new:{newline}")
    kept = "".join(line for line in lines if line not in added)
    assert kept == (text if lines[-1] not in added or text.endswith("\n") else text + newline)


@given(modules(), st.permutations([Before, After, Replace]))
def test_changes_at_one_anchor_commute(module, kinds):
    result = flat(changed(module[0], *(k(PLACE, ANCHOR, f"{k.__name__}()") for k in kinds)))
    start = result.index("Before()")
    assert result[start : start + 3] == ["Before()", "Replace()", "After()"]


@given(modules())
def test_nothing_to_do_changes_nothing(module):
    assert rewrite(module[0], []) == module[0]


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    x = 2\n",
        "def f():\n    x = 1\n    x = 1\n",
        "def f():\n    if a: x = 1\n",
        "def f():\n    x = 1; y = 2\n",
        "def g():\n    x = 1\n",
        "def f():\n    x = 1\ndef f():\n    x = 1\n",
    ],
)
def test_an_absent_ambiguous_or_crowded_anchor_fits_nowhere(text):
    assert Source(text).splices_for(Before(PLACE, "x = 1", "new()")) == []


def test_nothing_is_put_into_an_elif_chain():
    text = "def f():\n    if a:\n        pass\n    elif b:\n        pass\n"
    assert Source(text).splices_for(Before(PLACE, "if b: ...", "new()")) == []


def test_inside_chooses_between_twins():
    text = "def f():\n    if a:\n        x = 1\n    else:\n        x = 1\n"
    result = changed(text, Replace(PLACE, "x = 1", "x = 2", inside="if a: ..."))
    assert result == "def f():\n    if a:\n        x = 2\n    else:\n        x = 1\n"


def test_every_twin_can_be_replaced():
    text = "def f():\n    if a:\n        x = 1\n    else:\n        x = 1\n"
    assert changed(text, ReplaceEvery(PLACE, "x = 1", "x = 2")) == text.replace("1", "2")


def test_comments_stay_with_their_statement():
    text = "def f():\n    # Why.\n    x = 1  # How.\n"
    result = changed(text, Before(PLACE, "x = ...", "new()"), Replace(PLACE, "x = 1", "x = 2"))
    assert result == "def f():\n    new()\n    # Why.\n    x = 2  # How.\n"


def test_an_import_is_added_once_below_the_leading_ones():
    text = '"""Doc."""\nimport a\n\ndef f(): pass\nimport late\n'
    result = rewrite(text, [Source(text).splice_for_import("b", "c")] * 2)
    assert result == text.replace("import a\n", "import a\nfrom b import c\n")
    assert Source(result).splice_for_import("b", "c") is None


def test_overlapping_splices_are_refused():
    with pytest.raises(ValueError, match="overlap at line 2"):
        rewrite("a\nb\nc\n", [Splice(0, 2, ("x\n",)), Splice(1, 3, ("y\n",))])


def test_an_import_takes_its_sorted_place():
    text = "from top.a import x\nfrom top.c import y\nfrom . import z\n"
    result = rewrite(text, [Source(text).splice_for_import("top.b", "new")])
    assert result.splitlines()[1] == "from top.b import new"


@pytest.mark.parametrize(
    "text",
    [
        "\ndef f():\n    text = '''\nflush left\n'''\n    x = 1\n",
        "\n@decorator(\n    1,\n)\ndef f():\n    x = 1\n",
        "\ndef f():\n    y = [\n2]\n# Flush left.\n    x = 1\n",
    ],
)
def test_a_function_with_an_odd_layout_is_found_whole(text):
    assert Source(text).span("f") == range(1, text.count("\n"))
