"""The series for the installed release: it applies, and the patched tree is the fixed one."""

import json
import subprocess

import pytest
from expectations import expected_outcome, has_fault, is_shipped
from support import command, copy_megatron, git, make_repository, probe, python, snapshot, steps_of

from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS

pytestmark = pytest.mark.release


@pytest.fixture(scope="module")
def series(megatron_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    done = command("patch", megatron_root, "--output", folder)
    assert done.returncode == 0, done.stderr
    return [folder / name for name in (folder / "series").read_text().split()]


@pytest.fixture(scope="module")
def patched(series, megatron_root, tmp_path_factory):
    root = make_repository(copy_megatron(megatron_root, tmp_path_factory.mktemp("am"), False))
    git(root, "am", "--whitespace=error", *series)
    return root


def test_one_patch_for_each_fault(series, release):
    names = [fix.name for fix in FIXES if has_fault(fix.name, release)]
    assert [patch.stem[4:] for patch in series] == names and series == sorted(series)
    for patch in series:
        header = patch.read_text().partition("\n---\n")[0]
        assert all(
            f"\n{word}: " in header for word in ("Symptom", "Cause", "Upstream", "Drop when")
        )


@pytest.mark.parametrize("tool", ["git apply", "patch -p1 --fuzz=0 -i", "command"])
def test_every_tool_gives_the_same_tree(tool, series, patched, megatron_root, tmp_path):
    root = copy_megatron(megatron_root, tmp_path, bytecode=False)
    if tool == "command":
        assert command("patch", root).returncode == 0
    else:
        for patch in series:
            subprocess.run([*tool.split(), patch], cwd=root, check=True, capture_output=True)
    theirs = {p: v for p, v in snapshot(patched / "megatron").items() if "__pycache__" not in p}
    assert snapshot(root / "megatron") == theirs


def test_reverse_restores_this_release(megatron_root, tmp_path):
    root = copy_megatron(megatron_root, tmp_path, bytecode=False)
    stock = snapshot(root)
    assert command("patch", root).returncode == 0 and snapshot(root) != stock
    assert command("patch", root, "--reverse").returncode == 0 and snapshot(root) == stock


@pytest.mark.job
def test_live_and_patched_functions_have_the_same_syntax_trees(patched, megatron_root, release):
    places = {
        fix.name: [step.change.place for step in steps_of(fix, megatron_root)] for fix in FIXES
    }
    arguments = "lifecycle.py", "before", json.dumps(places), "--trees"
    live, in_source = probe(*arguments), probe(*arguments, path=[patched])
    assert in_source["trees"] == live["trees"]
    for fix in (fix.name for fix in FIXES if is_shipped(fix.name, release)):
        assert in_source["status"][fix] == (
            "in-source" if has_fault(fix, release) else "fixed-upstream"
        )
        assert all(live["in_memory"][fix]) and not any(in_source["in_memory"][fix])


@pytest.mark.job
def test_it_needs_nothing_of_this_package(patched):
    files = (patched / "megatron/core/ckpt_fix").rglob("[!_]*.py")
    helpers = [".".join(file.relative_to(patched).with_suffix("").parts) for file in files]
    imports = "; ".join(f"import {helper}" for helper in helpers)
    done = python(
        "-c", f"import sys; sys.modules['megatron_ckpt_fix'] = None; {imports}", path=[patched]
    )
    assert helpers and done.returncode == 0, done.stderr


@pytest.mark.job
@pytest.mark.network
def test_every_scenario_is_exact_with_the_plugin_off(
    patched, transformer_engine, release, is_sample
):
    names = ["native-dp2", "native-offload-half-fully", "rollback"] if is_sample else SCENARIOS
    done = command(
        "selftest",
        *names,
        "--json",
        path=[patched, transformer_engine],
        MEGATRON_CKPT_FIX_DISABLE="all",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {
        row["name"]: row["stock"]["outcome"] for row in json.loads(done.stdout)["scenarios"]
    }
    assert outcomes == {name: expected_outcome(name, release) for name in names}
