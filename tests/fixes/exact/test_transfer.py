"""Resumes on another layout or release, where the loaded state must equal the saved one."""

import os

import pytest
from expectations import at_least
from support import Jobs

from megatron_ckpt_fix.selftest.scenarios import FULLY, GATHERED

pytestmark = [pytest.mark.release, pytest.mark.job]

OFFLOAD = {"offload": 0.5, "precision_aware": True}
PADDED = {"format": FULLY, "bucket_size": 1000}
LAYOUTS = {
    "dp2-to-dp3": ({"dp": 2}, {"dp": 3}),
    "gathered-dp2-to-dp1": (
        {"format": GATHERED, "dp": 2} | OFFLOAD,
        {"format": GATHERED} | OFFLOAD,
    ),
    "tp2-to-dp2": (PADDED | {"tp": 2}, PADDED | {"dp": 2}),
    "mapped-tp2-to-dp3": ({"tp": 2}, {"dp": 3, "bucket_size": 1000}),
    "mapped-dp2-to-pp2": ({"dp": 2, "tied": True}, {"pp": 2, "tied": True}),
}


def transfer(folder, jobs, **options):
    with Jobs("transfer.py", folder, **options) as running:
        return {label: running[(label, *job)] for label, job in jobs.items()}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Gives the keys that differ after a save and a load with the fixes, or the load's error."""

    def run(name, saving, loading, saved_without=""):
        assert jobs[name, "save", name, saving, saved_without] == "saved"
        return jobs[name, "load", name, loading, ""]

    with Jobs("transfer.py", tmp_path_factory.mktemp("layouts")) as jobs:
        yield run


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sample(layout=["mapped-tp2-to-dp3", "tp2-to-dp2"])
def test_another_layout(layout, resumed):
    assert resumed(layout, *LAYOUTS[layout]) == []


@pytest.mark.usefixtures("reshardable_formats")
def test_state_that_stock_saved_shifted_is_refused(resumed, release):
    seen = resumed("damaged", PADDED | {"pp": 2}, PADDED | {"pp": 2}, "all")
    if at_least(release, "0.20.1"):
        assert seen == []
    else:
        assert "CheckpointFixError" in seen and "ends in zeros" in seen


def test_flattened_state_on_another_tensor_parallel_size(tmp_path, release):
    if at_least(release, "0.16.1"):
        pytest.skip("this release has no flattened tensors")
    flat = {"format": "fully_sharded_model_space"}
    jobs = {"save": ("save", "flat", flat | {"tp": 2}, ""), "load": ("load", "flat", flat, "")}
    assert transfer(tmp_path, jobs) == {"save": "saved", "load": []}


def test_a_checkpoint_that_stock_saved_without_its_step_is_refused(resumed, release):
    stepless = OFFLOAD | {"offload": 0.0}
    seen = resumed("stepless", stepless, stepless, "all")
    if at_least(release, "0.21.0"):
        assert seen == []
    else:
        assert "has no optimizer step" in seen and "--no-load-optim" in seen


@pytest.mark.skipif("PREVIOUS_MEGATRON" not in os.environ, reason="`make matrix` provides it")
def test_a_checkpoint_of_the_release_before(tmp_path, release):
    formats = {"reshardable": {}, "fully": {"format": FULLY}, "gathered": {"format": GATHERED}}
    saves = {name: ("save", name, options, "all") for name, options in formats.items()}
    saved = transfer(tmp_path, saves, path=[os.environ["PREVIOUS_MEGATRON"]])
    assert set(saved.values()) == {"saved"}
    loads = {name: ("load", name, options, "") for name, options in formats.items()}
    seen = transfer(tmp_path, loads | {"without": ("load", "reshardable", {}, "dtype-key-rename")})
    without = seen.pop("without")
    assert seen == {name: [] for name in formats}
    if release == "0.20.1":  # It renamed the keys.
        assert "that the job asks for" in without and "dtype_param_torch:bfloat16" in without
    else:
        assert without == []
