"""The package as users get it: installed away from the checkout, with and without Megatron."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import REPOSITORY, command, make_repository


def run(*arguments, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.run(arguments, cwd=cwd, env=env, capture_output=True, text=True)


def must(*arguments, cwd):
    done = run(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("wheel", marks=pytest.mark.network),
        pytest.param("git", marks=[pytest.mark.network, pytest.mark.full("the wheel stands in")]),
    ],
)
def installed(request, tmp_path_factory):
    """The `bin` folder of a new environment that has this package and no Megatron."""
    home = tmp_path_factory.mktemp("install")
    project = home / "project"
    shutil.copytree(REPOSITORY, project, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    if request.param == "wheel":
        must(sys.executable, "-m", "build", "--outdir", home / "dist", project, cwd=home)
        (requirement,) = (home / "dist").glob("*.whl")
    else:
        make_repository(project)
        requirement = f"git+{project.as_uri()}"
    must(sys.executable, "-m", "venv", home / "venv", cwd=home)
    must(home / "venv/bin/pip", "install", requirement, cwd=home)
    shutil.rmtree(project)
    return home / "venv" / "bin"


def test_without_megatron_the_import_is_harmless(installed):
    code = "import megatron_ckpt_fix as m; m.revert(); m.apply(); print({*m.status().values()})"
    done = run(installed / "python", "-c", code, cwd=installed)
    assert (done.stdout, done.stderr) == ("{'pending'}\n", "")


@pytest.mark.parametrize(("name", "status"), [("doctor", 1), ("selftest", 2)])
def test_without_megatron_the_commands_say_what_is_missing(installed, name, status):
    done = run(installed / "megatron-ckpt-fix", name, cwd=installed)
    assert done.returncode == status
    assert "megatron-core is not installed" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.job
def test_with_megatron_the_selftest_runs(installed, megatron_root):
    # A folder on the path lends its packages, but not its editable install of the checkout.
    lent = os.pathsep.join(map(str, [megatron_root, Path(sysconfig.get_path("purelib"))]))
    program = installed / "megatron-ckpt-fix"
    done = run(program, "selftest", "native", cwd=installed, PYTHONPATH=lent)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[1].split()[2:] == ["crash", "exact"]


@pytest.mark.job
def test_the_selftest_fails_when_a_needed_fix_is_off():
    done = command("selftest", "--json", "Native", MEGATRON_CKPT_FIX_DISABLE="shared-step-tensor")
    assert done.returncode == 1
    (row,) = json.loads(done.stdout)["scenarios"]
    assert (row["name"], row["fixed"]["outcome"], row["fixed"]["step"]) == ("native", "drift", 5)
    assert row["fixed"]["cause"] == "update", "the first resumed gradients should still match"


def test_an_unknown_scenario_gets_one_line():
    done = command("selftest", "nativ")
    assert done.returncode == 2
    assert (
        done.stderr == "megatron-ckpt-fix: selftest: unknown name 'nativ'. Did you mean native?\n"
    )
