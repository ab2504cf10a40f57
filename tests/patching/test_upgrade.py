"""Trees that an earlier release of ours patched, and trees that only some fixes fit."""

import ast
import json
import subprocess

import pytest
from support import TESTS, command, copy_megatron, snapshot

from megatron_ckpt_fix.engine.match import parse
from megatron_ckpt_fix.fixes import FIXES

OPTIMIZER = "megatron/core/optimizer/distrib_optimizer.py"
RECORD = ".megatron-ckpt-fix.json"
ADDED = "process-group-in-content-metadata"
HELPERS = "megatron/core/ckpt_fix"
# What `patch --only` made of the 0.16.1 wheel at version 1, with its record and helpers.
SAMPLE = TESTS / "samples/upgrade-v1/tree.diff"
OLD = "native-adam-empty-template,shared-step-tensor,step-left-in-param-groups,scheduler-adds-steps"


@pytest.fixture
def copy(megatron_root, tmp_path):
    return lambda name: copy_megatron(megatron_root, tmp_path / name, bytecode=False)


@pytest.fixture
def old(copy):
    root = copy("old")
    subprocess.run(["patch", "-p1", "--silent", "-i", SAMPLE], cwd=root, check=True)
    return root


def patch(*arguments):
    done = command("patch", "--json", *arguments)
    return done.returncode, done.stderr or json.loads(done.stdout)["fixes"]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_an_upgrade_gives_the_tree_that_patching_anew_does(old, copy, tmp_path):
    stock, new = snapshot(copy("stock")), copy("new")
    assert patch(old, "--check", "--only", OLD)[1]["step-left-in-param-groups"] == "missing"
    assert "Upgrade it first" in patch(old, "--output", tmp_path / "series")[1]
    assert patch(old, "--only", "shared-step-tensor")[0] == patch(new, "--only", OLD)[0] == 0
    assert snapshot(old / "megatron") == snapshot(new / "megatron")
    assert patch(old, "--check", "--only", OLD) == (0, dict.fromkeys(OLD.split(","), "in-source"))
    assert patch(old, "--reverse")[0] == 0 and snapshot(old) == stock


def test_without_a_record_the_old_lines_stay_and_count(old):
    (old / RECORD).unlink()
    assert patch(old)[0] == patch(old, "--check")[0] == 0
    text = (old / OPTIMIZER).read_text()
    assert (text.count('del param_group["step"]'), text.count("drop_step_from_groups")) == (1, 0)


def test_an_upgrade_takes_out_a_fix_that_never_fitted(old):
    file = old / "megatron/core/optimizer_param_scheduler.py"
    edit(file, "state_dict['num_steps']\n", "state_dict['num_steps'] - self.num_steps\n")
    assert "scheduler-adds-steps is unrecognised" in patch(old)[1]
    assert patch(old, "--skip-unrecognised")[0] == 0
    assert "may have advanced already" not in file.read_text()


def test_old_lines_that_never_fitted_are_found_without_a_record(old):
    (old / RECORD).unlink()
    file = old / "megatron/core/optimizer_param_scheduler.py"
    edit(file, "state_dict['num_steps']\n", "state_dict['num_steps'] - self.num_steps\n")
    assert "scheduler-adds-steps is unrecognised: the tree carries the fix" in patch(old)[1]


def test_the_lines_of_a_skipped_fix_get_this_releases_helpers(copy):
    root = copy("fork")
    assert patch(root, "--only", "padding-only-shard")[0] == 0
    (root / RECORD).unlink()
    helper = root / "megatron/core/ckpt_fix/exact/buckets.py"
    ours = helper.read_text()
    helper.write_text(ours + "OF_ANOTHER_RELEASE = True\n")
    edit(root / OPTIMIZER, "'empty bucket encountered'", "'reworded'")
    found = patch(root, "--only", "shared-step-tensor", "--skip-unrecognised")
    assert found == (0, {"shared-step-tensor": "patched", "padding-only-shard": "unrecognised"})
    assert helper.read_text() == ours


def test_every_edit_of_version_1_is_still_known_and_has_its_helpers():
    """Else a tree from that release's patch files would be patched twice."""
    by_name = {fix.name: fix for fix in FIXES}
    for name, module, function, code, uses in json.loads(
        SAMPLE.with_name("edits.json").read_text()
    ):
        known = [
            (ast.dump(ast.Module(parse(change.code), [])), list(change.helpers))
            for each in by_name[name].edits
            for change in (*each.changes, *each.former)
            if change.place == (module, function)
        ]
        assert (ast.dump(ast.parse(code)), [use.partition(".")[2] for use in uses]) in known, name


@pytest.mark.parametrize("as_series", [False, True])
@pytest.mark.sample(as_series=[True])
def test_skip_unrecognised_leaves_out_that_fix_and_those_that_need_it(as_series, copy, tmp_path):
    root = copy("fork")
    edit(root / OPTIMIZER, 's["step"] = step\n', "s.update(step=step)\n")
    options = ["--output", tmp_path / "series"] if as_series else []
    status, error = patch(root, *options)
    assert status == 2 and "add --skip-unrecognised" in error
    status, states = patch(root, "--skip-unrecognised", *options)
    skipped = {name for name, state in states.items() if state == "unrecognised"}
    dependants = "native-adam-empty-template", "rank-state-in-common-state"
    assert (status, skipped) == (0, {"shared-step-tensor", *dependants})
    for file in sorted(tmp_path.glob("series/*.patch")):
        subprocess.run(["patch", "-p1", "--silent", "-i", file], cwd=root, check=True)
    assert "steps or [0.0]" not in (root / OPTIMIZER).read_text()
    assert (patch(root, "--check", "--skip-unrecognised")[0], patch(root, "--check")[0]) == (0, 1)


def test_a_tree_from_old_patch_files_moves_to_the_new_layout_and_back(old, copy):
    (old / RECORD).unlink()
    before, new = snapshot(old), copy("new")
    assert patch(old, "--check", "--only", OLD)[1]["native-adam-empty-template"] == "missing"
    assert patch(old, "--only", "shared-step-tensor")[0] == patch(new, "--only", OLD)[0] == 0
    assert snapshot(old / HELPERS) == snapshot(new / HELPERS)
    assert "ckpt_fix.native_adam" not in (old / OPTIMIZER).read_text()
    assert patch(old, "--check", "--only", OLD)[0] == 0
    assert patch(old, "--reverse") == (0, dict.fromkeys(OLD.split(","), "in-source"))
    assert snapshot(old) == before


def test_the_move_can_be_written_as_a_series(old, copy, tmp_path):
    (old / RECORD).unlink()
    new = copy("new")
    assert patch(old, "--only", ADDED, "--output", tmp_path / "series")[0] == 0
    first, *others = sorted(tmp_path.glob("series/*.patch"))
    assert [file.stem for file in (first, *others)] == ["100-upgrade-helpers", "105-" + ADDED]
    assert f"Needs: {first.name}" in others[0].read_text()
    subprocess.run(["git", "apply", first], cwd=old, check=True)  # It is whole by itself.
    assert patch(old, "--check", "--only", OLD)[0] == patch(new, "--only", OLD)[0] == 0
    assert snapshot(old / HELPERS) == snapshot(new / HELPERS)


def test_an_old_import_moves_even_if_its_call_was_edited(old):
    (old / RECORD).unlink()
    edit(old / OPTIMIZER, "state(self.optimizer)", "state(optimizer=self.optimizer)")
    assert patch(old, "--skip-unrecognised", "--only", "scheduler-adds-steps")[0] == 0
    assert "ckpt_fix.exact.native_adam import allocate" in (old / OPTIMIZER).read_text()
    assert (old / HELPERS / "exact/native_adam.py").exists()


def test_an_old_import_that_cannot_move_stops_the_upgrade(old):
    (old / RECORD).unlink()
    edit(
        old / OPTIMIZER, "import allocate_native_adam_state", "import allocate_native_adam_state, x"
    )
    before = snapshot(old)
    status, error = patch(old)
    assert status == 2 and "imports x from" in error and snapshot(old) == before
