"""Every fix, through every order of import, on the installed Megatron."""

import ast
import json
import py_compile

import pytest
from expectations import CORE_FIXES, has_fault
from support import copy_megatron, file_of, probe, steps_of

from megatron_ckpt_fix.engine.rewrite import Source, Splice, rewrite

pytestmark = [pytest.mark.parametrize("fix", [fix.name for fix in CORE_FIXES]), pytest.mark.job]


@pytest.fixture(scope="module")
def steps(megatron_root):
    return {
        fix.name: [
            s for s in steps_of(fix, megatron_root) if s.change.place.package == "megatron.core"
        ]
        for fix in CORE_FIXES
    }


@pytest.fixture(scope="module")
def observe(steps):
    places = json.dumps({fix: [step.change.place for step in steps[fix]] for fix in steps})
    return lambda order, *more, **options: probe("lifecycle.py", order, places, *more, **options)


@pytest.fixture(scope="module")
def before(observe):
    return observe("before", "--trees")


@pytest.fixture(scope="module")
def after(observe):
    return observe("after")


@pytest.fixture(scope="module")
def altered(observe, steps, megatron_root, tmp_path_factory):
    """Observes a copy of Megatron in which `alter` has been at each edited file."""

    def run(alter, *more):
        root = copy_megatron(megatron_root, tmp_path_factory.mktemp("megatron"))
        for module in {step.change.place.module for each in steps.values() for step in each}:
            alter(module, file_of(root, module))
        return observe("before", *more, path=[root])

    return run


@pytest.fixture(scope="module")
def reformatted(altered):
    def alter(module, file):
        text = "# A fork.\n" + ast.unparse(ast.parse(file.read_text()))
        file.write_bytes(text.replace("\n", "\r\n").encode())

    return altered(alter, "--trees")


@pytest.fixture(scope="module")
def changed_anchor(altered, steps):
    def alter(module, file):
        source = Source(file.read_text())
        splices = []
        for change in (each[-1].change for each in steps.values() if each):
            if change.place.module == module:
                (node,) = source.find(change.place.function, change.anchor, change.inside)
                gone = (" " * node.col_offset + "pass\n",)
                splices.append(Splice(node.lineno - 1, node.end_lineno, gone))
        outermost = [s for s in splices if not any(o.start < s.start < o.stop for o in splices)]
        file.write_text(rewrite(source.text, outermost))

    return altered(alter)


@pytest.fixture(scope="module")
def sourceless(altered):
    def alter(module, file):
        py_compile.compile(file, file.with_suffix(".pyc"), doraise=True)
        file.unlink()

    return altered(alter)


@pytest.fixture
def state(fix, release):
    return "applied" if has_fault(fix, release) else "fixed-upstream"


@pytest.fixture
def needed(fix, release):
    if not has_fault(fix, release):
        pytest.skip("this release does not have the fault")


def test_import_before_megatron(fix, state, before):
    assert before["early"][fix] == "pending"
    assert before["status"][fix] == state
    assert set(before["in_memory"][fix]) == ({True} if state == "applied" else set())
    assert before["warnings"] == []


@pytest.mark.release
def test_import_after_megatron(fix, state, after):
    assert after["status"][fix] == state
    assert set(after["still_stock"][fix]) == ({False} if state == "applied" else set())


def test_either_order_gives_the_same_code(fix, needed, before, after):
    assert before["trees"][fix] == after["trees"][fix]


@pytest.mark.release
def test_alias_gets_the_fix_and_applying_twice_changes_nothing(fix, needed, after):
    assert set(after["alias"][fix]) == set(after["twice"][fix]) == {True}


@pytest.mark.release
def test_revert_restores_stock_until_applied_again(fix, needed, after):
    assert set(after["reverted"][fix]) == {True}
    assert after["names_left"] == []
    assert (after["reverted_status"][fix], after["again"][fix]) == ("disabled", "applied")


@pytest.mark.release
def test_function_replaced_by_someone_else(fix, needed, after):
    seen = after["shadowed"][fix]
    assert (seen["early"], seen["restored"], seen["late"]) == ("shadowed", "applied", "shadowed")
    assert seen["left_alone"]
    assert seen["warnings"] == 1
    assert "is shadowed: something else has replaced megatron.core." in seen["strict"]


@pytest.mark.full("test_patch_command.py patches a reformatted tree")
def test_reformatted_source(fix, state, before, reformatted):
    assert reformatted["status"][fix] == state
    assert reformatted["trees"][fix] == before["trees"][fix]


@pytest.mark.parametrize("tree", ["changed_anchor", "sourceless"])
@pytest.mark.sample(tree=["changed_anchor"])
def test_unrecognised_code_is_left_alone_with_one_warning(fix, needed, tree, request):
    seen = request.getfixturevalue(tree)
    assert seen["status"][fix] == "unrecognised"
    assert set(seen["in_memory"][fix]) == {False}
    for warnings in (seen["warned_at_import"], seen["warnings"]):
        assert sum(f"fix {fix} is unrecognised" in warning for warning in warnings) == 1
