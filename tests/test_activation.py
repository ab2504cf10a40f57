"""`status()` stays true, and the process unharmed, whatever the program around it does."""

import sys

import pytest
from support import command, copy_megatron, probe, python

from tools.releases import TOO_OLD, unpack


@pytest.mark.job
def test_threads_and_reloads():
    assert probe("bystander.py", "threads_and_reloads") == {
        "threads": [["applied", True, False]] * 3,
        "reloaded": ["applied", True],
        "imported anew": ["applied", True],
        "reverted": ["disabled", False],
        "warnings": [],
    }


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.job
@pytest.mark.sample(order=["last"])
def test_a_patched_tree_and_the_import_share_their_helpers(order, megatron_root, tmp_path):
    root = copy_megatron(megatron_root, tmp_path)
    assert command("patch", root, "--only", "guard").returncode == 0
    assert probe("bystander.py", "on_a_patched_tree", order, path=[root]) == {
        "known": [True, True],
        "one helper": True,
        "one error": [True, True, True],
        "states": ["in-source", "applied", True],
        "warnings": [],
    }


@pytest.mark.network
@pytest.mark.full("it installs and imports another release")
def test_an_older_release_is_told_once_and_left_alone():
    root = unpack(sys.executable, f"megatron-core=={TOO_OLD}")
    found = probe("bystander.py", "too_old", path=[root])
    assert (found["seen"], found["applied"]) == (["unrecognised", False], False)
    assert ["older than 0.13.1" in warning for warning in found["warnings"]] == [True]
    done = command("patch", root, "--skip-unrecognised", "--output", root / "never")
    assert (done.returncode, done.stderr.count("older than 0.13.1")) == (2, 1)
    done = command("patch", root, "--check")
    assert (done.returncode, done.stdout.count("older than 0.13.1")) == (1, 1)


def test_coverage_can_report_on_a_fixed_function(tmp_path):
    """A package of Megatron's name with one real function, since coverage slows an import."""
    package = tmp_path / "megatron/core/dist_checkpointing"
    package.mkdir(parents=True)
    (package / "utils.py").write_text("def extract_nonpersistent(state):\n    return state\n")
    (package / "serialization.py").write_text("def load_content_metadata(): pass\n")
    for folder in (package, *package.parents[:2]):
        (folder / "__init__.py").touch()
    (tmp_path / "job.py").write_text(
        "import megatron_ckpt_fix\n"
        "from megatron.core.dist_checkpointing.utils import extract_nonpersistent as function\n"
        "print(function(function.__code__.co_filename))\n"
    )
    assert "in memory" in python("-m", "coverage", "run", "job.py", cwd=tmp_path).stdout
    done = python("-m", "coverage", "report", cwd=tmp_path)
    assert done.returncode == 0 and "job.py" in done.stdout, done.stdout + done.stderr
