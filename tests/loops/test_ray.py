"""The Ray example, on a release whose CPU offload does not resume by itself."""

from resumes import EXAMPLES
from support import python

SCRIPT = EXAMPLES / "ray_actor.py"
EXACT = ["step 4: exact", "step 5: exact", "step 6: exact"]


def test_the_hook_makes_the_resume_exact():
    done = python(SCRIPT, timeout=200)
    assert (done.returncode, done.stdout.splitlines()) == (0, EXACT), done.stderr


def test_an_import_in_the_driver_does_not_reach_the_actors():
    run = "import megatron_ckpt_fix, runpy, sys; runpy.run_path(sys.argv.pop(1), None, '__main__')"
    done = python("-c", run, SCRIPT, "--no-hook", timeout=200)
    assert done.returncode == 1 and "step 6: differs in loss, weights" in done.stdout, done.stderr
