"""What several test files need: fresh interpreters and copies of Megatron."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.patching import find_tree
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

TESTS = Path(__file__).parent
REPOSITORY = TESTS.parent


def python(*arguments, path=(), cwd=None, timeout=600, **variables):
    """Run a new interpreter, with the folders in `path` ahead of the installed Megatron."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=_environment(path, variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def command(*arguments, **options):
    return python("-m", "megatron_ckpt_fix", *arguments, **options)


def probe(script, *arguments, **options):
    """Run a script of tests/probes, and return the JSON on its last line."""
    done = python(TESTS / "probes" / script, *arguments, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def copy_megatron(root, to, bytecode=True):
    ignore = None if bytecode else shutil.ignore_patterns("__pycache__")
    shutil.copytree(root / "megatron", to / "megatron", ignore=ignore)
    return to


def copy_files_that_fixes_read(root, to):
    markers = {m.place.module for fix in FIXES for edit in fix.edits for m in edit.unless}
    for module in markers.union(["megatron.core.__init__"], *(fix.modules for fix in FIXES)):
        if file_of(root, module).exists():
            file_of(to, module).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file_of(root, module), file_of(to, module))
    return to


def file_of(root, module):
    return root.joinpath(*module.split(".")).with_suffix(".py")


def steps_of(fix, root):
    return plan(fix, find_tree(root)).steps


def snapshot(root):
    """Every file's bytes and mode, and every folder, apart from git's own."""
    paths = (path for path in root.rglob("*") if ".git" not in path.parts)
    return {
        str(path.relative_to(root)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in paths
    }


def git(root, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@test.invalid"]
    done = subprocess.run(
        ["git", "-C", root, *identity, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_repository(root):
    git(root, "init")
    git(root, "add", "--all")
    git(root, "commit", "-m", "Start")
    return root


def selected(request, fixture):
    """The tests of this run that use a fixture, so that it can do only what those need."""
    return [test for test in request.session.items if fixture in test.fixturenames]


def parameters(test):
    return test.callspec.params if hasattr(test, "callspec") else {}


class Jobs:
    """A script of tests/probes that imports Megatron once, and then runs each job on demand.

    So selecting one test runs only the jobs that it reads. The other end is probes/serving.py.
    """

    def __init__(self, script, *arguments, path=(), **variables):
        self._command = [sys.executable, TESTS / "probes" / script, *map(str, arguments)]
        self._env = _environment(path, ENVIRONMENT | variables)
        self._process, self._answers = None, {}

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if self._process:
            if error:
                self._process.terminate()
            self._process.communicate()
            self._log.close()

    def __getitem__(self, job):
        question = json.dumps(job)
        if question not in self._answers:
            self._answers[question] = self._ask(question)
        result, error = self._answers[question]
        assert not error, error
        return result

    def _ask(self, question):
        if not self._process:
            self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._process = subprocess.Popen(self._command, env=self._env, text=True, **pipes)
        if self._process.poll() is None:
            print(question, file=self._process.stdin, flush=True)
            if answer := self._process.stdout.readline():
                return json.loads(answer)
        self._log.seek(0)
        return None, f"the probe has ended: {self._log.read()[-4000:]}"


def in_job(module, adam="fused", ranks=1, path=(), **variables):
    """Runs functions of a test module on stock and with the fixes, with Megatron ready.

    `jobs[name]` is `(stock, fixed)`, each being rank 0's result, or the first error as one line.
    """
    path = [Path(sys.modules[module].__file__).parent, TESTS, REPOSITORY, *path]
    return _StockAndFixed("in_job.py", adam, module, ranks, path=path, **variables)


class _StockAndFixed(Jobs):
    def __getitem__(self, name):
        return tuple(super().__getitem__(name))


def _environment(path, variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("MEGATRON_CKPT_FIX_")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, path), env.get("PYTHONPATH")]))
    return env | variables
