"""verl's own save and load, which keep weights, optimizer and RNG state in separate folders."""

import shutil

import pytest
from expectations import at_least
from runs import OFFLOAD, Runs

WARM_UP = {"lr_warmup_steps": 5}
CASES = {
    "hugging-face": {},
    "dist-ckpt": {"dist_ckpt": True},
    "param-offload": {"param_offload": True, "scores_first": True},
    "dist-ckpt-param-offload": {"dist_ckpt": True, "param_offload": True, "scores_first": True},
    "cpu-offload": {"param_offload": True, "scores_first": True, **OFFLOAD},
    "data-parallel": {"ranks": 2, "dp": 2},
    "pipeline-parallel": {"ranks": 2, "pp": 2, "dist_ckpt": True},
    "scheduler-loaded": {"schedule": WARM_UP | {"use_checkpoint_opt_param_scheduler": True}},
}


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    with Runs("in_verl", tmp_path_factory.mktemp("verl"), "global_step_3") as runs:
        yield runs


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(case=["cpu-offload"])
def test_a_resume_is_exact_and_verified(verl, case):
    verl.check_exact(**CASES[case])


@pytest.mark.full("it needs an older release")
@pytest.mark.parametrize("dist_ckpt", [False, True])
def test_an_asynchronous_save(verl, release, dist_ckpt):
    if at_least(release, "0.17.1"):
        pytest.skip("verl uses a queue that this release no longer has")
    verl.check_exact(async_save=True, dist_ckpt=dist_ckpt, **OFFLOAD)


@pytest.mark.full("CI runs one case")
def test_another_layout(verl):
    without_rng = {"dist_ckpt": True, "load_contents": ["model", "optimizer"]}
    verl.check_another_layout({"ranks": 2, "tp": 2}, {"ranks": 2, "pp": 2}, **without_rng)


def test_cpu_offload_drifts_on_stock(verl):
    verl.check_drift_on_stock(**CASES["cpu-offload"])


@pytest.mark.full("CI runs one case")
@pytest.mark.parametrize("case", ["hugging-face", "dist-ckpt-param-offload"])
def test_a_lost_moment_is_named(verl, case):
    verl.check_lost_moment(**CASES[case])


@pytest.mark.full("CI runs one case")
def test_a_changed_weight_in_the_hugging_face_files_is_named(verl, tmp_path):
    straight = verl.start()
    changed = shutil.copytree(straight.folder, tmp_path / "run")
    (file,) = changed.rglob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)
    (verdict,) = verl.resume(straight, load=str(changed), strict="").verdicts
    assert verdict.startswith("resume is not exact") and "weights differ" in verdict


@pytest.mark.full("CI runs one case")
def test_the_restarted_warm_up_is_named(verl):
    straight = verl.start(schedule=WARM_UP)
    resumed = verl.resume(straight, strict="")
    assert resumed.drift_from(straight) >= {"learning rate", "weights"}
    (warning,) = resumed.warnings
    assert "warm-up" in warning and not any("resume verified" in line for line in resumed.lines)
    assert "warm-up" in verl.resume(straight).error
