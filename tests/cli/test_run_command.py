import os
import signal
import subprocess
import sys
import venv

import pytest
from support import command, python

# Judged by the code that runs, without importing the package, which would turn the fixes on.
REPORT = """
import multiprocessing, os

def report():
    from megatron.core.optimizer import DistributedOptimizer
    fixed = "in memory" in DistributedOptimizer.state_dict.__code__.co_filename
    os.write(1, f"fixed={fixed}\\n".encode())

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""
LOADED = "import sys; print('megatron_ckpt_fix' in sys.modules)"


def run(*words, **options):
    return command("run", "--", *words, timeout=120, **options)


@pytest.mark.job
def test_it_reaches_a_process_spawned_by_a_child_of_torchrun(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(REPORT)
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meet"
    torchrun = "-m", "torch.distributed.run", *meeting, "--rdzv-conf=store_type=file"
    local = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # So that nothing listens on a port.
    done = run(sys.executable, *torchrun, "--local-addr=127.0.0.1", script, **local)
    assert (done.returncode, done.stdout) == (0, "fixed=True\n"), done.stderr
    assert python(script).stdout == "fixed=False\n"


@pytest.mark.parametrize("file", ["sitecustomize.py", "sitecustomize/__init__.py"])
@pytest.mark.parametrize("depth", [1, 2])
def test_an_existing_sitecustomize_runs_once(file, depth, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1; MINE = 7")
    again = [sys.executable, "-m", "megatron_ckpt_fix", "run", "--"] * (depth - 1)
    code = f"{LOADED}; import sitecustomize; print(sys.runs, sitecustomize.MINE)"
    done = run(*again, sys.executable, "-c", code, path=[tmp_path])
    assert (done.stdout, done.stderr) == ("True\n1 7\n", "")


def test_a_broken_sitecustomize_is_reported_and_does_not_stop_the_fixes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("raise ValueError('theirs')")
    done = run(sys.executable, "-c", LOADED, path=[tmp_path])
    assert done.stdout == "True\n"
    assert done.stderr.count("ValueError: theirs") == 2  # In our own process too.


def test_a_python_without_this_package(tmp_path):
    venv.create(tmp_path / "bare")
    only_ours = 'PYTHONPATH="${PYTHONPATH%%:*}" exec "$@"'
    words = "sh", "-c", only_ours, "sh", tmp_path / "bare/bin/python", "-c", LOADED
    assert run(*words, cwd=tmp_path).stdout == "True\n"


def test_a_failed_activation_stops_the_job():
    done = run("env", "MEGATRON_CKPT_FIX_DISABLE=typo", sys.executable, "-c", "print('trained')")
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert "cannot turn the fixes on" in line and "'typo'" in line


def test_arguments_and_exit_status_pass_through():
    done = run("sh", "-c", 'printf "%s|" "$@"; exit 37', "sh", "--", "-h", "a b", "")
    assert (done.returncode, done.stdout) == (37, "--|-h|a b||")
    assert command("run", "sh", "-c", "exit 3").returncode == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    words = [sys.executable, "-m", "megatron_ckpt_fix", "run", "sh", "-c", "echo; exec sleep 20"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(30) == -number


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "needs a command"),
        ([""], "needs a command"),
        (["no-such-program"], "cannot run 'no-such-program': No such file"),
        ([os.devnull], "Permission denied"),
        ([sys.executable, "-uI", "-c", "pass"], "with -I"),
        ([sys.executable, "-W", "ignore", "-S", "job.py"], "with -S"),
    ],
)
def test_mistakes_get_one_line(words, reason):
    done = run(*words, PATH=os.defpath)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and reason in line


def test_options_of_the_script_are_not_taken_for_pythons():
    assert run(sys.executable, "-Wignore::ImportWarning", "-c", LOADED, "-I").stdout == "True\n"
