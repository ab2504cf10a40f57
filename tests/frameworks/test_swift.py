"""ms-swift's own save and load, under its patches of torch's reader and planner."""

import shutil

import pytest
from runs import FIXED, OFFLOAD, STOCK, Runs

CASES = {
    "full": {},
    "cpu-offload": OFFLOAD,
    "asynchronous": {"async_save": True, **OFFLOAD},
    "data-parallel": {"ranks": 2, "dp": 2},
    "tied-across-stages": {"ranks": 2, "pp": 2, "tied": True},
}


@pytest.fixture(scope="module")
def swift(tmp_path_factory):
    with Runs("in_swift", tmp_path_factory.mktemp("swift"), "checkpoint-3") as runs:
        yield runs


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(case=["cpu-offload"])
def test_a_resume_is_exact_and_verified(swift, case):
    swift.check_exact(**CASES[case])


@pytest.mark.full("CI runs one case")
def test_another_expert_parallel_size(swift):
    whole, spread = ({"ranks": 2, "expert_ranks": size} for size in (1, 2))
    swift.check_another_layout(spread, whole, dp=2, experts=True)


@pytest.mark.full("CI runs one case")
def test_it_refuses_another_pipeline_parallel_size_by_itself(swift):
    resumed = swift.resume(swift.start(), ranks=2, options={"pp": 2})
    assert "in load_mcore_checkpoint: (TP, PP) mismatch" in resumed.error


def test_cpu_offload_drifts_on_stock(swift):
    swift.check_drift_on_stock(**OFFLOAD)


@pytest.mark.full("CI runs one case")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("converter", [STOCK, FIXED], ids=["stock", "fixed"])
def test_a_run_that_began_with_converted_weights(swift, converter, lora):
    swift.check_exact(base=swift.export(converter), lora=lora)


@pytest.mark.full("CI runs one case")
def test_a_lost_moment_is_named(swift):
    swift.check_lost_moment()
    swift.check_lost_moment(base=swift.export(), lora=True)


@pytest.mark.full("CI runs one case")
def test_an_adapter_on_another_base_is_named(swift):
    straight = swift.start(base=swift.export(), lora=True)
    other = {"base": swift.export(seed=8), "lora": True}
    resumed = swift.resume(straight, options=other, strict="")
    assert "loss" in resumed.drift_from(straight)
    (verdict,) = resumed.verdicts
    assert verdict.startswith("resume is not exact") and "weights differ" in verdict


@pytest.mark.full("CI runs one case")
def test_its_threaded_reader_does_not_get_around_the_checksums(swift, tmp_path):
    straight = swift.start()
    damaged = shutil.copytree(straight.folder, tmp_path / "run")
    weight = max(damaged.rglob("*.distcp"), key=lambda file: file.stat().st_size)
    content = bytearray(weight.read_bytes())
    for offset in range(len(content) // 2, len(content), 512):
        content[offset] ^= 1
    weight.write_bytes(content)
    assert weight.name in swift.resume(straight, load=str(damaged), strict="").error
