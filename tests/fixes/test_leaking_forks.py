"""Checkpoints in which a fork has left rank 0's steps or padding flags in the common state."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from expectations import outcome_on_stock
from forks import leaking
from support import Jobs, command

pytestmark = [
    pytest.mark.release,
    pytest.mark.job,
    pytest.mark.network,
    pytest.mark.usefixtures("reshardable_formats"),
]

STOCK, FIXED, FIX = "all", "", "rank-state-in-common-state"
OFFLOAD = {"offload": 1.0, "precision_aware": True}
LAYOUTS = {
    "dp1": OFFLOAD,
    "half-dp2": OFFLOAD | {"offload": 0.5, "dp": 2},
    "buckets-dp2": OFFLOAD | {"dp": 2, "bucket_size": 1000},
    "tp2": OFFLOAD | {"tp": 2},
    "pp2": OFFLOAD | {"pp": 2},
    "ep2": OFFLOAD | {"dp": 2, "experts": True},
}
MERGE_FAILS = "ValueError in merge"
full = pytest.mark.full("it imports another Megatron")


@pytest.fixture(scope="module")
def fork(megatron_root, tmp_path_factory):
    return leaking(megatron_root, tmp_path_factory.mktemp("fork"), "step")


@pytest.fixture(scope="module")
def on_fork(fork, transformer_engine):
    with Jobs("resume_jobs.py", "fused", path=[fork, transformer_engine]) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def on_release(transformer_engine):
    with Jobs("resume_jobs.py", "fused", path=[transformer_engine]) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def leaked(on_fork, tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaked")
    return lambda name: on_fork["save", LAYOUTS[name], STOCK, str(folder / name)]


@pytest.mark.parametrize("layout", ["half-dp2", "buckets-dp2", "pp2", "ep2"])
@pytest.mark.sample(layout=["half-dp2"])
def test_a_forks_leaked_steps(layout, leaked, on_fork):
    assert on_fork["resume", LAYOUTS[layout], FIX, leaked(layout)].startswith(MERGE_FAILS)
    assert on_fork["resume", LAYOUTS[layout], FIXED, leaked(layout)] == "exact"


@full
@pytest.mark.parametrize("layout", ["dp1", "tp2"])
def test_the_fork_still_loads_those_whose_lists_fit(layout, leaked, on_fork):
    assert on_fork["resume", LAYOUTS[layout], FIXED, leaked(layout)] == "exact"


@full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_load_on_a_release(layout, leaked, on_release, release):
    # 0.15.3 fails earlier, as with any offloaded optimizer in this format.
    error = "AssertionError in sharded_param_state" if release == "0.15.3" else MERGE_FAILS
    assert on_release["resume", LAYOUTS[layout], STOCK, leaked(layout)].startswith(error)
    assert on_release["resume", LAYOUTS[layout], FIXED, leaked(layout)] == "exact"


@full
@pytest.mark.parametrize("layout", ["dp1", "half-dp2", "ep2"])
def test_a_repaired_copy_needs_no_fix_for_the_leak(layout, leaked, on_release, release, tmp_path):
    found = command("check", leaked(layout), "--json")
    assert [each["kind"] for each in json.loads(found.stdout)["findings"]] == ["rank-state-leaked"]
    assert command("repair", leaked(layout), tmp_path / "out").returncode == 0
    # Earlier releases drift after any resume with CPU offload.
    disabled = STOCK if outcome_on_stock("offload", release) == "exact" else FIX
    assert on_release["resume", LAYOUTS[layout], disabled, str(tmp_path / "out")] == "exact"


@full
def test_through_another_data_parallel_size(leaked, on_release, tmp_path):
    two, three = LAYOUTS["buckets-dp2"], LAYOUTS["buckets-dp2"] | {"dp": 3}
    there = on_release["move", three, FIXED, leaked("buckets-dp2"), str(tmp_path / "there")]
    back = on_release["move", two, FIXED, there, str(tmp_path / "back")]
    again = on_release["move", two, FIXED, leaked("buckets-dp2"), str(tmp_path / "again")]
    found = command("diff", back, again)
    assert found.returncode == 0, found.stdout + found.stderr


@full
def test_a_new_save_does_not_leak_and_the_fork_finds_its_step(on_fork, tmp_path):
    saved = on_fork["save", LAYOUTS["ep2"], FIXED, str(tmp_path / "new")]
    about_the_step = f"{FIX},scalar-step-treated-as-shard,offload-step-reset"
    assert on_fork["resume", LAYOUTS["ep2"], about_the_step, saved] == "exact"


@full
def test_torchs_adam(fork, tmp_path):
    options = {"dp": 2}
    with Jobs("resume_jobs.py", "native", path=[fork]) as jobs:
        saved = jobs["save", options, STOCK, str(tmp_path / "saved")]
        assert jobs["resume", options, FIX, saved].startswith(MERGE_FAILS)
        assert jobs["resume", options, FIXED, saved] == "exact"
    with Jobs("resume_jobs.py", "native") as jobs:
        assert jobs["resume", options, FIXED, saved] == "exact"


@full
def test_leaked_padding_flags(megatron_root, transformer_engine, on_release, tmp_path):
    fork, options = leaking(megatron_root, tmp_path / "fork", "step", "padding"), {"dp": 2}
    with Jobs("resume_jobs.py", "fused", path=[fork, transformer_engine]) as jobs:
        saved = jobs["save", options, STOCK, str(tmp_path / "saved")]
        assert jobs["resume", options, STOCK, saved].startswith(MERGE_FAILS)
        assert jobs["resume", options, FIXED, saved] == "exact"
    assert on_release["resume", options, STOCK, saved].startswith(MERGE_FAILS)
    assert on_release["resume", options, FIXED, saved] == "exact"


@full
@pytest.mark.skipif("PREVIOUS_MEGATRON" not in os.environ, reason="`make matrix` provides it")
def test_a_fork_of_the_release_before(transformer_engine, on_release, tmp_path):
    fork = leaking(Path(os.environ["PREVIOUS_MEGATRON"]), tmp_path / "fork", "step")
    with Jobs("resume_jobs.py", "fused", path=[fork, transformer_engine]) as jobs:
        saved = jobs["save", LAYOUTS["half-dp2"], STOCK, str(tmp_path / "saved")]
    if saved.startswith("AssertionError"):
        pytest.skip("that release has no format that could leak")
    assert on_release["resume", LAYOUTS["half-dp2"], FIXED, saved] == "exact"


@full
def test_a_step_that_lags_is_told(leaked, on_fork, tmp_path):
    copy = shutil.copytree(leaked("half-dp2"), tmp_path / "copy")
    if not (copy / "common.pt").exists():
        pytest.skip("this release keeps its common state in a shard")
    common = torch.load(copy / "common.pt", weights_only=False)
    (buckets,) = common["optimizer"]["param_state"][0].values()
    next(piece for piece in buckets[0] if not piece["step"].ndim)["step"] = torch.tensor(1.0)
    torch.save(common, copy / "common.pt")
    resume = "resume", LAYOUTS["half-dp2"], FIXED, str(copy)
    assert on_fork[resume].startswith("exact; ") and "different step counts" in on_fork[resume]
    strict = on_fork[(*resume, {"MEGATRON_CKPT_FIX_STRICT": "state"})]
    assert strict.startswith("CheckpointFixError") and "(1, 2)" in strict
