"""Each set-up in docs/frameworks.md reaches a Ray actor that is started in its framework's way."""

import json
import sys

import pytest
from support import REPOSITORY, TESTS, command, python

SCRIPT = TESTS / "probes/ray_workers.py"
PATH = [REPOSITORY / "examples"]
HOOK = {"worker_process_setup_hook": "megatron_ckpt_fix.apply"}


def is_reached(done):
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_hook_in_ray_init_as_for_verl():
    assert is_reached(python(SCRIPT, json.dumps(HOOK), path=PATH))


def test_the_hook_of_a_submitted_job_as_for_slime():
    job = json.dumps({"runtime_env": HOOK, "metadata": {}})  # How `ray job submit` passes it on.
    assert is_reached(python(SCRIPT, "{}", path=PATH, RAY_JOB_CONFIG_JSON_ENV_VAR=job))


@pytest.mark.parametrize("forwarded", [True, False])
def test_run_needs_a_driver_that_forwards_its_path_as_nemo_rl_and_skyrl_do(forwarded):
    words = sys.executable, SCRIPT, "{}", *["PYTHONPATH"] * forwarded
    assert is_reached(command("run", "--", *words, path=PATH)) == forwarded
