"""A team takes one tier at a time, or leaves single fixes out."""

import json
import re
import shutil
import subprocess

import pytest
from support import (
    command,
    copy_files_that_fixes_read,
    copy_megatron,
    git,
    make_repository,
    probe,
    python,
    snapshot,
)

from megatron_ckpt_fix import patching
from megatron_ckpt_fix._version import VERSION
from megatron_ckpt_fix.fixes import FIXES, NAMES_BY_TIER

NAMES = [fix.name for fix in FIXES]
FIRST_SIX = [
    "101-native-adam-empty-template",
    "102-scalar-step-treated-as-shard",
    "103-shared-step-tensor",
    "104-step-left-in-param-groups",
    "105-process-group-in-content-metadata",
    "106-offload-classes-in-common-state",
]
SAMPLE_STRIDE = 11  # The sample leaves out every eleventh patch, and `make full` each one.
STATUS = "import json, megatron_ckpt_fix as m; print(json.dumps(m.status()))"


@pytest.fixture(scope="module")
def stock(megatron_root, tmp_path_factory):
    return copy_files_that_fixes_read(megatron_root, tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="module")
def series(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    patching.write_series(patching.find_tree(stock), NAMES, folder)
    return sorted(folder.glob("*.patch"))


def needs_of(patch):
    return re.findall(r"\S+\.patch", re.search(r"\nNeeds: (.*?)\n\n", patch.read_text(), re.S)[1])


def with_dependants(name, needs):
    found = {name}
    while more := {other for other in needs if found.intersection(needs[other])} - found:
        found |= more
    return found


def patched_copy(stock, root, names):
    patching.patch(patching.find_tree(shutil.copytree(stock, root)), names)
    return root


def helpers_in(root):
    folder = root / "megatron/core/ckpt_fix"
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*.py")}


def test_the_first_digit_is_the_tier(series):
    assert [patch.stem for patch in series[:6]] == FIRST_SIX
    for digit, tier in zip("123", ("exact", "storage", "guard"), strict=True):
        names = {patch.stem[4:] for patch in series if patch.name.startswith(digit)}
        assert names and names <= set(NAMES_BY_TIER[tier])


def test_a_header_says_what_changes_and_what_shows_it(series):
    header = " ".join(series[2].read_text().partition("\n---\n")[0].split())
    assert f"Subject: [PATCH] {FIXES[2].title} Fix: shared-step-tensor" in header
    assert "Changes: It edits `DistributedOptimizer.load_state_dict`. Shown by" in header
    assert "`megatron-ckpt-fix selftest native`" in header and "Needs: no other patch" in header


def test_a_fix_brings_only_the_helpers_that_it_imports(stock, tmp_path):
    root = patched_copy(stock, tmp_path / "tree", [name[4:] for name in FIRST_SIX])
    assert helpers_in(root) == {
        "__init__.py",
        "optimizer_names.py",
        "exact/__init__.py",
        "exact/native_adam.py",
        "exact/optimizer_classes.py",
        "exact/process_groups.py",
    }
    for file in (root / "megatron/core/ckpt_fix").rglob("*.py"):
        licence, origin, *_ = file.read_text().splitlines()
        assert licence.endswith("Apache-2.0") and f"megatron-ckpt-fix {VERSION}" in origin


@pytest.mark.job
@pytest.mark.network
def test_the_first_tier_is_exact_without_the_others(
    series, megatron_root, transformer_engine, tmp_path
):
    root = make_repository(copy_megatron(megatron_root, tmp_path, bytecode=False))
    git(root, "am", *(patch for patch in series if patch.name.startswith("1")))
    assert {name.split("/")[0] for name in helpers_in(root) if "/" in name} == {"exact"}
    assert command("patch", root, "--check", "--only", " Exact ").returncode == 0
    assert command("patch", root, "--check", "--only", "storage").returncode == 1
    scenarios = "shared-metadata", "offload-fully"
    off = {"MEGATRON_CKPT_FIX_DISABLE": "all"}
    done = command("selftest", "--json", *scenarios, path=[root, transformer_engine], **off)
    rows = json.loads(done.stdout)["scenarios"]
    assert [(row["fixed"]["outcome"], row["fixed"]["guard"]) for row in rows] == [("exact", [])] * 2


def test_each_patch_file_can_be_left_out_with_those_that_need_it(
    series, stock, tmp_path, is_sample
):
    needs = {patch.name: needs_of(patch) for patch in series}
    assert len(set().union(*needs.values())) < len(series) / 3, "most patches should go alone"
    for left_out in list(needs)[:: SAMPLE_STRIDE if is_sample else 1]:
        rest = [patch for patch in series if patch.name not in with_dependants(left_out, needs)]
        root = shutil.copytree(stock, tmp_path / left_out)
        text = b"".join(patch.read_bytes() for patch in rest)
        subprocess.run(["git", "apply"], input=text, cwd=root, check=True)
        # So each change is in its right place, and no helper is missing.
        wanted = patched_copy(stock, tmp_path / f"{left_out}.wanted", [p.stem[4:] for p in rest])
        assert snapshot(root / "megatron") == snapshot(wanted / "megatron"), left_out


@pytest.mark.parametrize("last", ["save-overwrites-in-place", "failed-writer-hangs"])
def test_a_fix_that_comes_last_spoils_no_others_lines(last, stock, tmp_path):
    root = patched_copy(stock, tmp_path / "tree", [name for name in NAMES if name != last])
    (root / ".megatron-ckpt-fix.json").unlink()  # As in a tree from the patch files.
    assert command("patch", root).returncode == command("patch", root, "--check").returncode == 0


@pytest.mark.job
def test_without_each_fix_and_its_dependants_the_rest_imports(
    series, stock, tmp_path, caplog, is_sample
):
    needs = {fix.name: fix.relies_on for fix in FIXES}
    roots = [
        patched_copy(stock, tmp_path / name, set(NAMES) - with_dependants(name, needs))
        for name in (patch.stem[4:] for patch in series[:: SAMPLE_STRIDE if is_sample else 1])
    ]
    broken = patched_copy(stock, tmp_path / "broken", NAMES[:6])
    (broken / "megatron/core/ckpt_fix/optimizer_names.py").unlink()
    assert caplog.text == ""
    assert [line.split(":")[0] for line in probe("import_trees.py", *roots, broken)] == ["broken"]


def test_a_fix_relies_only_on_its_own_tier_and_earlier_ones():
    available = []
    for names in NAMES_BY_TIER.values():
        available += names
        assert all(set(fix.relies_on) <= set(available) for fix in FIXES if fix.name in names)


def test_tiers_can_be_disabled():
    done = python("-c", STATUS, MEGATRON_CKPT_FIX_DISABLE=" Storage , guard")
    states = json.loads(done.stdout)
    assert [name for name in states if states[name] != "disabled"] == NAMES_BY_TIER["exact"]
    mistyped = command("doctor", MEGATRON_CKPT_FIX_DISABLE="storag")
    assert mistyped.returncode == 2 and "Did you mean storage?" in mistyped.stderr


@pytest.mark.job
def test_doctor_groups_by_tier_and_calls_no_idle_fix_applied():
    off = "checkpoint-read-unchecked,lr-change-on-resume,shared-step-tensor"
    done = command("doctor", MEGATRON_CKPT_FIX_DISABLE=off)
    assert done.returncode == 0, done.stdout + done.stderr
    sections = re.findall(r"Tier: (\w+)\nfix +state *\n(.*?)\n(?:\n|$)", done.stdout, re.S)
    rows = {tier: dict(map(str.split, text.splitlines())) for tier, text in sections}
    assert {tier: list(states) for tier, states in rows.items()} == NAMES_BY_TIER
    assert rows["storage"]["foreign-shard-unnoticed"] == "disabled"
    assert rows["exact"]["override-erases-group-rates"] == "disabled"
    assert rows["exact"]["native-adam-empty-template"] == "applied"  # It still ends the crash.
    assert "Warning: shared-step-tensor is disabled, and without it" in done.stdout
    assert "it does nothing without checkpoint-read-unchecked" in done.stdout
