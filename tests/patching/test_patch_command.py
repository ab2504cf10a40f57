import ast
import itertools
import json
import shutil
import subprocess
import sys

import pytest
from expectations import CORE_FIXES
from support import (
    TESTS,
    command,
    copy_files_that_fixes_read,
    git,
    make_repository,
    python,
    snapshot,
)

from megatron_ckpt_fix import patching
from megatron_ckpt_fix.cli import main

NAMES = [fix.name for fix in CORE_FIXES]
OPTIMIZER = "megatron/core/optimizer/distrib_optimizer.py"
RECORD = ".megatron-ckpt-fix.json"


@pytest.fixture
def tree(megatron_root, tmp_path):
    return copy_files_that_fixes_read(megatron_root, tmp_path / "tree")


@pytest.fixture
def patch(capsys, monkeypatch):
    """Runs the command in this process: its status, and its states or its error."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        status = main(["patch", "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == (status == 2)
        return status, err or json.loads(out)["fixes"]

    return run


def edit(file, old, new):
    assert old.encode() in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))


def test_check_patch_again_and_reverse(tree, patch):
    stock = snapshot(tree)
    status, states = patch(tree, "--check")
    needed = [name for name in NAMES if states[name] == "missing"]
    assert status == 1 and len(needed) >= 9 and snapshot(tree) == stock

    def all_are(state):
        return states | dict.fromkeys(needed, state)

    assert patch(tree) == (0, all_are("patched"))
    patched = snapshot(tree)
    assert patch(tree) == patch(tree, "--check") == (0, all_are("in-source"))
    assert snapshot(tree) == patched != stock
    (tree / "megatron/core/ckpt_fix/__pycache__").mkdir()
    assert patch(tree, "--reverse") == (0, dict.fromkeys(needed, "reversed"))
    assert patch(tree, "--reverse") == (0, {})
    assert snapshot(tree) == stock


@pytest.mark.parametrize("fix", NAMES)
@pytest.mark.sample(fix=["native-adam-empty-template"])
def test_each_fix_comes_and_goes_alone(fix, tree, patch):
    stock = snapshot(tree)
    if patch(tree, "--only", f" {fix.upper()},") == (0, {fix: "fixed-upstream"}):
        pytest.skip("this release does not have the fault")
    states = patch(tree, "--check")[1]
    assert [name for name in states if states[name] == "in-source"] == [fix]
    assert patch(tree)[0] == patch(tree, "--check")[0] == 0
    assert patch(tree, "--reverse", "--only", fix) == (0, {fix: "reversed"})
    states = patch(tree, "--check")[1]
    assert [name for name in states if states[name] == "missing"] == [fix]
    assert patch(tree, "--reverse")[0] == 0
    assert snapshot(tree) == stock


def test_line_ends_modes_links_formatting_and_other_edits_survive(tree, patch, tmp_path):
    for file in tree.rglob("*.py"):
        text = "\ufeff# é\n" + ast.unparse(ast.parse(file.read_text()))
        file.write_bytes(text.replace("\n", "\r\n").encode())
    (tree / OPTIMIZER).rename(tmp_path / "real.py")
    (tree / OPTIMIZER).symlink_to(tmp_path / "real.py")
    (tree / OPTIMIZER).chmod(0o750)
    theirs = "import gc\r\n", "import gc\r\nimport ours\r\n"
    edit(tree / OPTIMIZER, *theirs)
    expected = snapshot(tree)
    edit(tree / OPTIMIZER, *theirs[::-1])

    assert patch(tree)[0] == 0
    content = (tree / OPTIMIZER).read_bytes()
    assert b"step.clone()" in content and content.count(b"\n") == content.count(b"\r\n")
    edit(tree / OPTIMIZER, *theirs)
    assert patch(tree, "--reverse")[0] == 0
    assert snapshot(tree) == expected and (tree / OPTIMIZER).is_symlink()


def test_a_series_for_a_crlf_tree_applies(tree, patch, tmp_path):
    for file in tree.rglob("*.py"):
        file.write_bytes(file.read_bytes().rstrip().replace(b"\n", b"\r\n"))
    assert patch(make_repository(tree), "--output", tmp_path / "out")[0] == 0
    git(tree, "am", "--keep-cr", *sorted((tmp_path / "out").glob("*.patch")))
    assert patch(tree, "--check")[0] == 0
    status, error = patch(tree, "--reverse")
    assert status == 2 and "git revert" in error


def test_output_never_replaces_another_series(tree, patch, tmp_path):
    stock, out = snapshot(tree), tmp_path / "out"
    assert patch(tree, "--output", out)[0] == patch(tree, "--output", out)[0] == 0
    written = snapshot(out)
    assert "another series" in patch(tree, "--output", out, "--only", "shared-step-tensor")[1]
    assert (snapshot(tree), snapshot(out)) == (stock, written)


def test_an_unsafe_subset_gets_a_warning(tree, patch, caplog):
    patch(tree, "--only", "native-adam-empty-template,shared-step-tensor")
    assert caplog.text == ""
    patch(tree, "--reverse", "--only", "shared-step-tensor")
    assert "without shared-step-tensor, native-adam-empty-template turns a crash" in caplog.text


@pytest.mark.parametrize(("keyword", "wrapped"), [("True", True), ("False", False)])
@pytest.mark.sample(keyword=["True"])
def test_a_fork_that_spells_out_weights_only(keyword, wrapped, tree, patch):
    reader = tree / "megatron/core/dist_checkpointing/strategies/common.py"
    edit(
        reader,
        "load_path, map_location='cpu'",
        f"load_path, map_location='cpu', weights_only={keyword}",
    )
    assert patch(tree)[0] == patch(tree, "--check")[0] == 0
    assert ("with optimizer_classes_allowed" in reader.read_text()) == wrapped


def test_an_edited_helper_is_never_lost(tree, patch):
    patch(tree)
    helper = tree / "megatron/core/ckpt_fix/exact/optimizer_classes.py"
    edit(helper, "import contextlib", "import contextlib, os")
    before = snapshot(tree)
    assert "has been edited" in patch(tree, "--reverse", "--only", "shared-step-tensor")[1]
    assert patch(tree, "--check")[1]["offload-classes-in-common-state"] == "missing"
    assert snapshot(tree) == before


def test_reverse_leaves_what_came_from_patch_files(tree, patch, tmp_path):
    patch(make_repository(tree), "--output", tmp_path / "out", "--only", "shared-step-tensor")
    git(tree, "am", *(tmp_path / "out").glob("*.patch"))
    before = snapshot(tree)
    patch(tree)
    assert patch(tree, "--reverse")[1]["shared-step-tensor"] == "in-source"
    assert snapshot(tree) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: edit(file, 's["step"] = step\n', "s.update(step=step)\n"),
        lambda file: edit(file, "import gc", "<<<<<<< HEAD"),
        lambda file: file.chmod(0o444),
        lambda file: file.unlink(),
    ],
    ids=["changed anchor", "syntax error", "read-only", "missing"],
)
def test_an_obstacle_changes_nothing_and_is_named(spoil, tree, patch):
    spoil(tree / OPTIMIZER)
    before = snapshot(tree)
    status, error = patch(tree)
    assert status == 2 and "shared-step-tensor" in error and OPTIMIZER in error
    assert patch(tree, "--check")[0] == 1
    assert snapshot(tree) == before


@pytest.mark.parametrize(
    "change",
    [
        ("step.clone()", "step.clone( )"),
        ("= step.clone()", "= step + 0"),
        ("steps or [0.0]", "steps or [1.0]"),
    ],
)
def test_reverse_refuses_when_our_lines_were_edited(change, tree, patch):
    patch(tree)
    edit(tree / OPTIMIZER, *change)
    before = snapshot(tree)
    assert patch(tree, "--reverse")[0] == 2
    assert snapshot(tree) == before


@pytest.mark.full("it patches the tree several times")
def test_a_reinstall_under_the_record_is_noticed(tree, patch):
    stock, original = snapshot(tree), (tree / OPTIMIZER).read_bytes()
    patch(tree)
    (tree / OPTIMIZER).write_bytes(original)
    (tree / "megatron/core/ckpt_fix/exact/process_groups.py").unlink()
    assert patch(tree, "--check")[1]["process-group-in-content-metadata"] == "missing"
    assert patch(tree)[0] == patch(tree, "--check")[0] == patch(tree, "--reverse")[0] == 0
    assert snapshot(tree) == stock


@pytest.mark.parametrize("how", ["kill", "full-disk", "power-cut"])
@pytest.mark.sample(how=["power-cut"])
def test_interrupted_at_every_file_operation(how, tree, patch, tmp_path):
    stock = snapshot(tree)
    whole = shutil.copytree(tree, tmp_path / "whole")
    only = "--only", "process-group-in-content-metadata"  # Two files, and new ones in a new folder.
    patch(whole, *only)
    for count in itertools.count(1):
        victim = shutil.copytree(tree, tmp_path / f"victim{count}")
        done = python(TESTS / "probes/interrupt_patch.py", victim, how, count, *only)
        if done.returncode == 77:
            break
        if how == "kill":
            assert done.returncode == -9 and snapshot(victim) == snapshot(whole)
        elif "Nothing was changed" in done.stderr:
            assert done.returncode == 2 and snapshot(victim) == stock
        elif (victim / ".megatron-ckpt-fix.journal").exists():
            assert "cut short" in patch(victim, "--check")[1]
        else:
            assert stock.items() <= snapshot(victim).items()
        assert patch(victim, *only)[0] == 0
        assert snapshot(victim) == snapshot(whole)
    assert count > 12


def test_several_runs_at_once(tree, patch):
    stock = snapshot(tree)
    arguments = [sys.executable, "-m", "megatron_ckpt_fix", "patch", tree]
    runs = [subprocess.Popen(arguments, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert patch(tree, "--reverse")[0] == 0 and snapshot(tree) == stock


@pytest.mark.parametrize("part", ["megatron", "megatron/core"])
@pytest.mark.sample(part=["megatron/core"])
def test_the_package_itself_names_the_tree(part, tree, patch):
    assert patch(tree / part)[0] == patch(tree, "--check")[0] == 0


def test_a_bridge_checkout(tree, patch, tmp_path):
    package = tmp_path / "bridge/src/megatron/bridge"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    assert "megatron/bridge/training/optim.py cannot be found" in patch(tmp_path / "bridge")[1]
    in_bridge_too = "save-overwrites-in-place", "ancestry-unrecorded", "guard"
    in_bridge_too += ("buckets-bound-to-layout",)
    names = [name for name in NAMES if name not in in_bridge_too]
    only = "--only", ",".join(names)  # tests/loops patches a real Bridge.
    assert patch(tmp_path / "bridge", *only) == (0, {})
    core = shutil.copytree(tree, tmp_path / "bridge/3rdparty/Megatron-LM")
    assert patch(tmp_path / "bridge", *only)[0] == patch(core, "--check", *only)[0] == 0


def test_it_imports_neither_torch_nor_megatron(tree):
    done = python("-X", "importtime", "-m", "megatron_ckpt_fix", "patch", tree)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "ast" in imported and not {"torch", "megatron"} & imported


def test_mistakes_get_one_line(tree, patch, tmp_path):
    assert "is not a folder" in patch(tmp_path / "absent")[1]
    assert "holds no Megatron" in patch(tmp_path)[1]
    assert "Did you mean shared-step-tensor?" in patch(tree, "--only", "shared-step")[1]
    assert "names no fix" in patch(tree, "--only", "")[1]
    assert command("patch", tree, "--check", "--reverse").returncode == 2
    outside = {
        "version": 1,
        "entries": [{"fix": "x", "hunks": [], "helpers": {"../x": {"before": "", "digest": ""}}}],
    }
    for record, word in [
        ("{", "damaged"),
        ('{"version": 2}', "newer"),
        (json.dumps(outside), "outside"),
    ]:
        (tree / RECORD).write_text(record)
        assert word in patch(tree, "--reverse")[1]


def test_a_version_1_record_and_journal_still_open(tmp_path):
    tree = shutil.copytree(TESTS / "samples/patched-v1", tmp_path / "tree")
    assert patching.reverse(patching.find_tree(tree), NAMES)[0].fix == "shared-step-tensor"
    assert {p.name for p in tree.rglob("*") if p.is_file()} == {"__init__.py", "toy.py"}
    assert (tree / "megatron/core/toy.py").read_text() == "def f():\n    return 1\n"
