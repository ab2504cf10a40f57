"""What `run` starts, and that has nothing to do with Megatron, runs as it does without `run`."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import REPOSITORY

OLD = ["2.7", "3.6", "3.7", "3.8", "3.9"]
RUN = sys.executable, "-B", "-m", "megatron_ckpt_fix", "run", "--"
STRICT = {"MEGATRON_CKPT_FIX_STRICT": "1"}


def interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for found in [
        *pyenv.glob(f"versions/{version}.*/bin/python"),
        shutil.which(f"python{version}"),
    ]:
        if found and not subprocess.run([found, "-V"], capture_output=True).returncode:
            return found
    pytest.skip(f"there is no Python {version}")


def outcome(*words, cwd=None, path=(), preexec_fn=None, **variables):
    env = {"PATH": os.defpath, "PYTHONDONTWRITEBYTECODE": "1", **variables}
    env["PYTHONPATH"] = os.pathsep.join(map(str, [*path, REPOSITORY]))
    done = subprocess.run(
        words, env=env, cwd=cwd, preexec_fn=preexec_fn, capture_output=True, text=True, timeout=60
    )
    return done.returncode, done.stdout, done.stderr


def as_on_stock(*words, **options):
    found = outcome(*RUN, *words, **options)
    assert found == outcome(*words, **options)
    return found


@pytest.fixture
def megatron(tmp_path):
    """No release of the real one imports on these Pythons."""
    (tmp_path / "megatron").mkdir()
    for name in ("__init__", "core", "training"):
        (tmp_path / "megatron" / f"{name}.py").touch()
    return tmp_path


@pytest.mark.parametrize("version", [*OLD, "3.10", "3.13"])
def test_any_python_runs_with_its_own_sitecustomize(version, tmp_path):
    words = interpreter(version), "-W", "error", "-c"
    code = "import sys; print(sys.path)\ntry: import sitecustomize as s; print(s.MINE)\n"
    code += "except ImportError: print('none')\nsys.exit(5)"
    status, out, err = as_on_stock(*words, code, **STRICT)
    assert (status, out.split()[-1], err) == (5, "none", "")
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    status, out, err = as_on_stock(*words, code, path=[tmp_path], **STRICT)
    assert (status, out.split()[-1], err) == (5, "7", "")


@pytest.mark.parametrize("version", OLD)
def test_an_old_python_says_once_that_megatron_lacks_the_fixes(version, megatron):
    words = interpreter(version), "-c", "import megatron.core, megatron.training; print('trained')"
    status, out, err = outcome(*RUN, *words, cwd=megatron)
    assert (status, out, err.count("\n")) == (0, "trained\n", 1)
    assert "the fixes are off" in err and "Python 3.10 or later" in err
    status, out, err = outcome(*RUN, *words, cwd=megatron, **STRICT)
    assert (status, out) == (1, "") and "RuntimeError: megatron-ckpt-fix: the fixes are off" in err
    as_on_stock(*words, cwd=megatron, MEGATRON_CKPT_FIX_DISABLE=" ALL", **STRICT)
    as_on_stock(*words, cwd=megatron, RANK="1")


def test_looking_for_megatron_is_no_import(megatron, tmp_path_factory):
    words = interpreter("3.9"), "-c"
    look = "import importlib.util; print(bool(importlib.util.find_spec('megatron')))"
    assert as_on_stock(*words, look, cwd=megatron, **STRICT) == (0, "True\n", "")
    attempt = "try: import megatron.core\nexcept ImportError: print('absent')"
    empty = tmp_path_factory.mktemp("empty")
    assert as_on_stock(*words, attempt, cwd=empty, **STRICT) == (0, "absent\n", "")
    assert "the fixes are off" in outcome(*RUN, *words, "import megatron", cwd=megatron)[2]


def test_a_path_that_hides_what_we_import(megatron):
    """As the backport of `typing` does, in an old tool's folder of libraries."""
    (megatron / "typing.py").write_text("MINE = 7")
    words = "sh", "-c", 'PYTHONPATH="$PYTHONPATH:$0" exec "$@"', megatron, interpreter("3.12"), "-c"
    assert as_on_stock(*words, "import typing; print(typing.MINE)") == (0, "7\n", "")
    status, _, err = outcome(*RUN, *words, "import megatron.core")
    assert (status, err.count("\n")) == (0, 1) and "the fixes are off" in err


@pytest.mark.parametrize("start", [["tool/main.py"], ["link.py"], ["tool"], ["-m", "main"]])
def test_a_script_gets_its_own_module_of_a_standard_name(start, tmp_path):
    (tool := tmp_path / "tool").mkdir()
    (tool / "typing.py").write_text("MINE = 7")
    for name in ("main.py", "__main__.py"):
        (tool / name).write_text("import typing; print(typing.MINE)")
    (tmp_path / "link.py").symlink_to(tool / "main.py")
    enter = "sh", "-c", 'cd "$0" && exec "$@"', tool if "-m" in start else tmp_path
    assert as_on_stock(*enter, interpreter("3.12"), *start) == (0, "7\n", "")


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_the_locale_is_not_the_one_that_python_chose_for_itself(locale):
    as_on_stock("sh", "-c", "echo ${LC_CTYPE-unset}", **locale)


def test_an_ignored_signal_stays_ignored():
    def ignore():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    assert as_on_stock("sh", "-c", "kill $$; echo alive", preexec_fn=ignore)[1] == "alive\n"


def test_a_script_without_a_first_line_goes_to_the_shell(tmp_path):
    (tmp_path / "launch").write_text('echo "$1"')
    (tmp_path / "launch").chmod(0o755)
    assert outcome(*RUN, "launch", "a b", PATH=str(tmp_path)) == (0, "a b\n", "")
