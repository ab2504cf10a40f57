"""When an edit fits a function, and when it only seems to."""

import textwrap

import pytest

from megatron_ckpt_fix.engine.fix import Before, Edit, Fix, Marker, Passage, Place, Replace
from megatron_ckpt_fix.engine.folder import Folder
from megatron_ckpt_fix.engine.plan import plan, plan_all

F = Place("toy.part.module", "f")


@pytest.fixture
def tree(tmp_path):
    def make(text):
        folder = Folder(tmp_path, {"toy.part": "."})
        folder.write("toy/part/module.py", textwrap.dedent(text))
        return folder

    return make


def fix(*edits, name="a", **options):
    return Fix(name, "", "", "", edits, **options)


def inserting(code, **options):
    return Edit.of(Before(F, "anchor()", code, **options))


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n anchor()",
        "def f(*, x=1):\n anchor()",
        "def f():\n for x in ():\n  anchor()",
        "def f():\n with open('') as (x, y): pass\n anchor()",
        "def f():\n from os import sep as x\n anchor()",
        "def f():\n def inner():\n  anchor()\n x = 1",
        "try:\n import x.y\nexcept ImportError:\n pass\ndef f():\n anchor()",
        "def f():\n anchor()\nclass x: pass",
    ],
)
def test_a_name_that_is_bound(text, tree):
    assert plan(fix(inserting("print([y for y in x])")), tree(text)).steps


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n anchor()",
        "def f():\n anchor()\n x = 1",
        "x = 1\ndef f():\n anchor()\n x = 2",
        "def f():\n [x for x in ()]\n anchor()",
        "def f():\n def inner(x): return x\n anchor()",
        "def f():\n key = lambda x: x\n anchor()",
        "def g(x): pass\nclass C:\n x = 1\ndef f():\n anchor()",
    ],
)
@pytest.mark.parametrize("code", ["print(x)", "x = x or 1", "x += 1", "[x for x in x]"])
def test_a_name_that_is_not(text, code, tree):
    found = plan(fix(inserting(code)), tree(text))
    assert found.reason == "f in toy/part/module.py has no `x` at that place"


def test_the_next_change_is_tried_and_earlier_edits_bind_names(tree):
    either = Edit.of(Before(F, "anchor()", "made = x"), Before(F, "anchor()", "made = 0"))
    found = plan(fix(either, inserting("print(made)")), tree("def f():\n anchor()"))
    assert [step.change.code for step in found.steps] == ["made = 0", "print(made)"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def helper(): pass\ndef f():\n anchor()", "has a `helper` of its own"),
        ("def f(helper):\n anchor()", "has a `helper` of its own"),
        ("made = 1\ndef f():\n anchor()\n return made", "uses `made` for something else"),
        (
            "from toy.ckpt_fix.home import helper\ndef f():\n helper(1)\n anchor()",
            "has another version of this fix",
        ),
    ],
)
def test_a_name_that_is_taken(text, reason, tree):
    edit = inserting("made = helper()", uses=("home.helper",))
    assert plan(fix(edit), tree(text)).reason.endswith(reason)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("start = 1\n other = 2\n anchor()", ""),
        ("start = 2\n anchor()", "does not hold `start = 1`"),
        ("start = 1\n anchor()\n start -= 1", "sets `start` in a way of its own"),
        ("start = 1\n start, end = g()\n anchor()", "sets `start` in a way of its own"),
    ],
)
def test_a_passage_must_be_whole(body, reason, tree):
    edit = inserting("start -= 5", passages=(Passage(F, ("start = 1",), ("start",)),))
    found = plan(fix(edit), tree(f"def f():\n {body}"))
    assert found.reason.removeprefix("f in toy/part/module.py ") == reason
    assert bool(found.steps) != bool(reason)


@pytest.mark.parametrize("marker", [Marker.lacks(F), Marker(F, "anchor()", absent=True)])
def test_a_renamed_function_is_not_taken_for_a_missing_feature(marker, tree):
    edits = fix(Edit.of(Replace(F, "anchor()", "print(1)"), unless=marker))
    assert plan(edits, tree("def f():\n anchor()")).state.value == "pending"
    assert plan(edits, tree("def g():\n anchor()")).state.value == "unrecognised"
    assert plan(edits, tree("def g():\n other()")).state.value == "fixed-upstream"


def test_a_fix_goes_with_one_that_it_needs(tree):
    fixes = [fix(inserting("print(1)"), needs=("b",)), fix(inserting("print(x)"), name="b")]
    found = plan_all(fixes, tree("def f():\n anchor()"))["a"]
    assert (found.steps, found.reason) == ((), "it needs b, which is unrecognised")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("start = x = 1", "does not hold `start = 1`"),
        ("start = 1", "has no `x` at that place"),
        ("start = 1\n x = 1\n start -= 2", "sets `start` in a way of its own"),
        ("start = 1\n x = 1", ""),
    ],
)
def test_code_that_the_tree_carries_must_fit_as_well(body, reason, tree):
    edit = inserting("start -= x", passages=(Passage(F, ("start = 1",), ("start",)),))
    found = plan(fix(edit), tree(f"def f():\n {body}\n start -= x\n anchor()"))
    assert found.reason.rpartition("module.py ")[2] == reason
    assert found.state.value == ("unrecognised" if reason else "in-source")


def test_the_reason_names_the_statement_that_differs(tree):
    edits = fix(inserting("print(1)", given="other(1)"))
    assert "`other(1)` in the form" in plan(edits, tree("def f():\n other(2)\n anchor()")).reason
    assert "`anchor()` exactly once" in plan(edits, tree("def f():\n other(1)")).reason
