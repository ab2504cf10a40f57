"""Both loops on two ranks, resumed from a local non-persistent checkpoint."""

import os
import shutil

import pytest
from expectations import at_least
from resumes import EXACT, FIXED, Runs
from support import TESTS

from megatron_ckpt_fix.runtime.disk.torch_zip import whole_archive

pytestmark = pytest.mark.full("tests/fixes/storage/test_local_files.py stands in")

UNCHECKED = "local-checkpoint-read-unchecked"
UNTRACKED = "untracked-resume-starts-over"
FOLDER = "--non-persistent-local-ckpt-dir"
LOCAL = "--non-persistent-ckpt-type local --non-persistent-save-interval 3 --save-interval 6"
REPLICATED = "--replication --replication-jump 1 --replication-factor 2"
LOOPS = {
    "lm": ("megatron_lm_pretrain.py", "megatron.training.training", f"{LOCAL} {REPLICATED}"),
    "bridge": (TESTS / "probes/bridge_local.py", "megatron.bridge.training.train", ""),
}


@pytest.fixture(scope="module", params=LOOPS)
def runs(request, tmp_path_factory, resiliency):
    script, module, options = LOOPS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    runs = Runs(script, module, "native", folder, resiliency)
    runs.save("saved", FIXED, *options.split(), FOLDER, f"{folder}/local", ranks=2, uneven=True)
    runs.resume("whole", "saved", FIXED, FOLDER, f"{folder}/local")
    runs.resume("flipped", "saved", FIXED, FOLDER, f"{folder}/damaged")
    runs.resume("flipped-off", "saved", UNCHECKED, FOLDER, f"{folder}/damaged")
    often = *options.split(), "--non-persistent-save-interval", "1", FOLDER, f"{folder}/often"
    runs.save("mixed", FIXED, *often, *["--save-interval", "3"] * bool(options), ranks=2)
    runs.resume("step-3-off", "mixed", "ckpt-step-overruled")
    runs.resume("step-3", "mixed", FIXED, "--save", f"{folder}/again")
    with runs:
        runs.ranks("saved")
        shutil.copytree(folder / "local", folder / "damaged")
        flip_in_largest_tensor(folder / "damaged/1/iter_0000003_1_local.pt")
        yield runs


def flip_in_largest_tensor(path):
    """Not in the first, which is Bridge's step: its ranks would then wait for each other."""
    with open(path, "r+b") as file:
        archive = whole_archive(file)
        at = archive.position_of(max(archive.storages(), key=archive.size_of)) + 3
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


def test_a_resume_is_exact_and_verified(runs):
    runs.check_verified("whole")
    assert "Loaded from the local checkpoint" in runs.ranks("whole")[0]["notes"][0]


def test_a_flipped_bit_ends_the_job_where_stock_trains_on(runs):
    assert "iter_0000003_1_local.pt is damaged" in runs.result("flipped")
    assert runs.verdict("flipped-off") >= {"master weights"}
    assert "master weights differ" in "".join(runs.warnings("flipped-off"))


def test_the_step_asked_for_wins_over_a_newer_local_checkpoint(runs, release, request):
    """The resumed run also saves local checkpoints that are older than the one it found."""
    is_repaired = "bridge" in request.node.name and at_least(release, "0.21.0")
    assert len(runs.ranks("step-3-off")[0]["steps"]) == (3 if is_repaired else 1)
    assert runs.verdict("step-3") == EXACT and runs.warnings("step-3") == []


def test_a_local_checkpoint_wins_over_the_pretrained_one(runs, request):
    """Before the first persistent save, the load folder has no tracker."""
    options = LOOPS[request.node.callspec.params["runs"]][2].split()
    pretrained = "--pretrained-checkpoint", str(runs.folder_of("mixed"))
    for label, disable in (("pretrained", FIXED), ("pretrained-off", UNTRACKED)):
        local = shutil.copytree(runs.folder / "local", runs.folder / f"local-{label}")
        folders = FOLDER, str(local), "--load", str(runs.folder / label)
        runs.save(label, disable, *options, *pretrained, *folders, ranks=2, uneven=True)
    assert runs.ranks("pretrained")[0]["steps"] == runs.ranks("saved")[0]["steps"][3:]
    stock = runs.result("pretrained-off")
    assert isinstance(stock, str) or len(stock[0]["steps"]) == 6


def test_a_recovery_passes_over_a_damaged_local_checkpoint(runs, request):
    """Of those that "mixed" saved, only the last is left, and the tracked one is set back to 3."""
    options = LOOPS[request.node.callspec.params["runs"]][2].split()
    load = shutil.copytree(runs.folder_of("mixed"), runs.folder / "set-back")
    (load / "latest_checkpointed_iteration.txt").write_text("3")
    (load / "latest_train_state.pt").unlink(missing_ok=True)
    local = shutil.copytree(runs.folder / "often", runs.folder / "often-damaged")
    flip_in_largest_tensor(local / "1/iter_0000005_1_local.pt")
    options += ["--non-persistent-save-interval", "1", FOLDER, str(local), "--load", str(load)]
    runs.save("recovered", FIXED, *options, ranks=2, habit="recovering")
    for rank, straight in zip(runs.ranks("recovered"), runs.ranks("mixed"), strict=True):
        assert rank["steps"] == straight["steps"][3:]
    (warning,) = runs.warnings("recovered")
    assert "_local.pt is damaged" in warning and "at iteration 3, and loses 2 steps" in warning
