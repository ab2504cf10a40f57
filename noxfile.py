"""`make matrix`, and the other targets that need another release, or another torch."""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tools import releases

_CHECK_OF_SCENARIOS = "tests/offline/test_real_checkpoints.py::test_no_finding_in_what_we_saved"
_PYTEST_ON_TWO_CORES = "-m", "pytest", "-q", "-n2", "--dist=loadgroup", "--no-loadscope-reorder"
_FOR_TESTS = "pytest", "pytest-xdist", "hypothesis", "torchdata", "--editable", "."
_WITH_LOOPS = sorted({*releases.BRIDGE, *releases.WITH_MEGATRON_LM})
_LOOPS = "test_megatron_lm.py", "test_bridge.py"
# Ray is a large install, and the sample would select no test of the other file. Nor would `-k`.
_NOT_IN_SAMPLE = "test_ray.py", "test_local_checkpoints.py"
# For CI's time. `make test` runs these on one release, and the matrix on all.
_NOT_ON_NEWEST = (
    "tests/fixes/exact/test_common_state.py",
    "tests/fixes/exact/test_training_state.py",
    "tests/fixes/exact/test_transfer.py::test_another_layout",
    "tests/fixes/storage/test_async_snapshot.py",
    "tests/fixes/storage/test_faults.py",
    "tests/fixes/storage/test_own_staging.py",
    "tests/fixes/storage/test_pickles.py",
    "tests/fixes/storage/test_save_side_effects.py",
    "tests/fixes/test_leaking_forks.py",
    "tests/layouts",
    "tests/patching/test_patched_tree.py::test_live_and_patched_functions",
    "tests/patching/test_patched_tree.py::test_reverse_restores_this_release",
)
_CONDA_FORGE = ["--channel", "conda-forge"]

nox.options.default_venv_backend = "venv"
nox.options.error_on_missing_interpreters = True

if shutil.which("pyenv"):  # Its shims answer only for the versions that are selected.
    installed = subprocess.check_output(["pyenv", "versions", "--bare"], text=True).split()
    os.environ["PYENV_VERSION"] = ":".join(installed)


@nox.session(python=sorted(set(releases.PYTHON.values())))
def matrix(session: nox.Session) -> None:
    """Torch is large, so releases share an environment and each has only a folder of its own."""
    if unknown := set(session.posargs) - releases.PYTHON.keys():
        session.error(f"{', '.join(unknown)}: choose from {', '.join(releases.PYTHON)}")
    chosen = [r for r in session.posargs or releases.PYTHON if releases.PYTHON[r] == session.python]
    if not chosen:
        session.skip("no release was chosen for this Python")
    session.install(*releases.SHARED, *_FOR_TESTS)
    python = str(Path(session.bin, "python"))
    for release in chosen:
        session.log(f"megatron-core {release}")
        session.run(python, *_PYTEST_ON_TWO_CORES, "-m", "release", env=_for_tests(python, release))


@nox.session(python=False, default=False)
def newest(session: nox.Session) -> None:
    """`make newest`: CI's sample of the matrix and of the loops."""
    for release, python, _ in _environments(session, [releases.NEWEST]):
        left_out = (f"--deselect={tests}" for tests in _NOT_ON_NEWEST)
        command = *_PYTEST_ON_TWO_CORES, "--sample", "-m", "release", *left_out
        session.run(python, *command, env=_for_tests(python, release))
    _run_loops(session, [releases.WITH_MOST_LOOP_FAULTS], "--sample")


@nox.session(python=False, default=False)
def on(session: nox.Session) -> None:
    """For `make fix`: takes a release, and the arguments for its Python."""
    chosen, *arguments = session.posargs
    for release, python, base in _environments(session, [chosen]):
        env = _for_tests(python, release)
        for test in _loop_tests(release):
            if any(f"tests/loops/{test}" in argument for argument in arguments):
                env = _path(*base, *_loop_extras(python, release, test))
        session.run(python, *arguments, env=env)


@nox.session(python=False, default=False)
def loops(session: nox.Session) -> None:
    """`make loops`: tests/loops, in the matrix's environments, with a folder for each extra."""
    _run_loops(session, session.posargs or _WITH_LOOPS)


@nox.session(python=False, default=False)
def requeues(session: nox.Session) -> None:
    """`make requeues`: the requeue campaign alone, of which `make loops` runs a few seeds."""
    chosen = session.posargs or [releases.WITH_MOST_LOOP_FAULTS, releases.NEWEST]
    _run_loops(session, chosen, "-s", "-k", "TestRequeues")


@nox.session(python=False, default=False)
def frameworks(session: nox.Session) -> None:
    """`make frameworks`: tests/frameworks, in the matrix's environments."""
    parser = argparse.ArgumentParser(prog="make frameworks")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--slime", default="")
    parser.add_argument("--megatron", default="")
    parser.add_argument("--sample", action="store_true")
    given = parser.parse_args(session.posargs)
    names = given.names or [name for name in releases.FRAMEWORKS if name != "slime" or given.slime]
    if unknown := set(names) - releases.FRAMEWORKS.keys():
        session.error(f"{', '.join(unknown)}: choose from {', '.join(releases.FRAMEWORKS)}")
    slime, megatron = (Path(each).expanduser().resolve() for each in (given.slime, given.megatron))
    signs = slime / "slime/backends", megatron / "megatron/training"
    if "slime" in names and not all(sign.is_dir() for sign in signs):
        session.error("give slime and its patched Megatron-LM: SLIME=DIR SLIME_MEGATRON=DIR")

    chosen = [(n, r) for n in names for r in releases.FRAMEWORKS[n][: 1 if given.sample else None]]
    needed = sorted({release for _, release in chosen})
    found = {release: (python, base) for release, python, base in _environments(session, needed)}
    runs = []
    for name, release in chosen:
        python, path = found[release]
        path = [*path, *_framework_extras(python, release, name)]
        if name == "slime":  # In place of the release's wheel.
            path[0:1] = megatron, slime
        test = f"tests/frameworks/test_{name}.py", *["--sample"] * given.sample
        runs.append(((python, "-m", "pytest", "-q", *test), _path(*path)))
    with ThreadPoolExecutor(2) as pool:
        started = [pool.submit(session.run, *command, env=env) for command, env in runs]
    for run in started:
        run.result()


@nox.session(python="3.12", venv_backend="micromamba", venv_params=_CONDA_FORGE, default=False)
def old_torch(session: nox.Session) -> None:
    """`make old-torch`: tests/pytorch without Megatron, on a torch with the stale state dict."""
    session.conda_install(releases.OLD_TORCH, "numpy", channel="conda-forge")
    session.install(*_FOR_TESTS)
    session.run("pytest", "-q", "-n2", *(session.posargs or ["tests/pytorch"]))


@nox.session(python=False, default=False)
def pretrained(session: nox.Session) -> None:
    """`make pretrained`: downloads two models, and resumes them under FSDP2 and in Bridge."""
    for release, python, base in _environments(session, [releases.WITH_PRETRAINED]):
        env = _path(*base, *_loop_extras(python, release, "test_bridge.py"))
        for test in ("test_hugging_face.py", "test_pretrained.py"):
            session.run(python, "-m", "pytest", "-qs", f"tests/loops/{test}", env=env)


@nox.session(python=False, default=False)
def sweep(session: nox.Session) -> None:
    """`make sweep`: every row, with the packages that Muon and asynchronous saves need."""
    for release, python, base in _environments(session, session.posargs or releases.PYTHON):
        extras = releases.unpack_resiliency(python, release)
        if releases.PYTHON[release] == "3.12":
            extras += [releases.unpack(python, wheel) for wheel in releases.MUON]
        session.log(f"megatron-core {release}")
        with tempfile.TemporaryDirectory() as kept:
            command = "-m", "megatron_ckpt_fix", "selftest", "--sweep", "--keep", kept
            session.run(python, *command, env=_path(*base, *extras))
            test = "-m", "pytest", "-q", _CHECK_OF_SCENARIOS
            session.run(python, *test, env={"KEPT_BY_SELFTEST": kept})


@nox.session(python=False, default=False)
def layouts(session: nox.Session) -> None:
    """`make layouts`: the whole sweep of pairs of layouts, of which the matrix runs a few."""
    chosen = list(_environments(session, session.posargs or releases.WITH_SERIES))
    command = "-m", "pytest", "-q", "tests/layouts"
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(session.run, python, *command, env=_path(*base))
            for _, python, base in chosen
        ]
    for run in runs:
        run.result()


@nox.session(python=False, default=False)
def faults(session: nox.Session) -> None:
    """`make faults`: the whole fault campaign, of which the matrix runs a sample."""
    for release, python, base in _environments(session, session.posargs or releases.WITH_SERIES):
        session.log(f"megatron-core {release}")
        command = "-m", "pytest", "-qs", "tests/fixes/storage/test_faults.py", "--all-faults"
        session.run(python, *command, env=_path(*base))


@nox.session(python=False, default=False)
def offline(session: nox.Session) -> None:
    """A part of `make benchmark`, on a release that has `verify_integrity_manifest`."""
    for _, python, (megatron, *_) in _environments(session, [releases.WITH_MANIFEST]):
        for benchmark in ("offline.py", "convert.py"):
            session.run(python, f"benchmarks/{benchmark}", env=_path(megatron))


@nox.session(python=False, default=False)
def tree(session: nox.Session) -> None:
    """`make tree`: a checkout, in the environment of the release that is nearest to it."""
    checkout = Path(session.posargs[0] if session.posargs else "").expanduser().resolve()
    if (checkout / "core/package_info.py").is_file():  # The package itself, as `patch` takes it.
        checkout = checkout.parent
    if not (about := checkout / "megatron/core/package_info.py").is_file():
        session.error("give the folder that has megatron/core in it: make tree TREE=DIR")
    session.run(sys.executable, "-m", "tools.undefined_names", str(checkout))
    minor = runpy.run_path(str(about))["MINOR"]
    nearest = min(releases.PYTHON, key=lambda release: abs(int(release.split(".")[1]) - minor))
    for _, python, (_, *others) in _environments(session, [nearest]):
        command = "-m", "megatron_ckpt_fix", "selftest", *(session.posargs[1:] or ["all"])
        session.run(python, *command, env=_path(checkout, *others))


def _environments(
    session: nox.Session, chosen: Collection[str], known: Collection[str] = releases.PYTHON
) -> Iterator[tuple[str, str, list[Path]]]:
    """Each release, the matrix's Python for it, and the folders to put on its path."""
    if unknown := set(chosen) - set(known):
        session.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    needed = sorted({f"matrix-{releases.PYTHON[release]}" for release in chosen})
    install = "--reuse-venv=yes", "--install-only", "--session", *needed, "--", *chosen
    session.run(sys.executable, "-m", "nox", *install)
    for release in chosen:
        name = f"matrix-{releases.PYTHON[release].replace('.', '-')}"
        python = str(releases.REPOSITORY / ".nox" / name / "bin" / "python")
        fused = releases.unpack(python, releases.TRANSFORMER_ENGINE)
        yield release, python, [*_megatron(python, release), fused]


def _megatron(python: str, release: str) -> list[Path]:
    wheels = f"megatron-core=={release}", *releases.ALSO.get(release, ())
    return [releases.unpack(python, wheel) for wheel in wheels]


def _path(*folders: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def _for_tests(python: str, release: str) -> dict[str, str]:
    env = _path(*_megatron(python, release))
    if earlier := [r for r in releases.PYTHON if r < release]:
        env["PREVIOUS_MEGATRON"] = str(releases.unpack(python, f"megatron-core=={earlier[-1]}"))
    return env


def _run_loops(session: nox.Session, chosen: Collection[str], *options: str) -> None:
    for release, python, base in _environments(session, chosen, _WITH_LOOPS):
        session.log(f"megatron-core {release}")
        is_part = bool({"--sample", "-k"} & set(options))
        tests = [test for test in _loop_tests(release) if not (is_part and test in _NOT_IN_SAMPLE)]
        files = [(test, test) for test in tests]  # Each file, and the one whose path it takes.
        files += [("test_convert.py", test) for test in _LOOPS if test in tests and not is_part]
        with ThreadPoolExecutor(2) as pool:  # Each file has its own path, which xdist cannot give.
            runs = [
                pool.submit(
                    session.run,
                    *(python, "-m", "pytest", "-q", *options, f"tests/loops/{test}"),
                    env=_path(*base, *_loop_extras(python, release, like)),
                )
                for test, like in files
            ]
        for run in runs:
            run.result()


def _loop_tests(release: str) -> list[str]:
    runs_on = {
        "test_megatron_lm.py": releases.WITH_MEGATRON_LM,
        "test_bridge.py": releases.BRIDGE,
        "test_ray.py": releases.WITH_RAY,
        "test_local_checkpoints.py": releases.BRIDGE.keys() & releases.RESILIENCY,
    }
    return [test for test, known in runs_on.items() if release in known]


def _loop_extras(python: str, release: str, test: str) -> list[Path]:
    """The further folders that a test file needs on its path."""
    if test == "test_ray.py":
        return [releases.install_apart(python, releases.WITH_RAY[release])]
    if test not in ("test_bridge.py", "test_local_checkpoints.py"):
        return []
    bridge, transformers = releases.BRIDGE[release]
    extras = [
        releases.unpack(python, f"megatron-bridge=={bridge}"),
        releases.install_apart(python, f"transformers=={transformers}", "hydra-core", "six"),
    ]
    if releases.PYTHON[release] == "3.11":  # Its torch is the CPU build, which lacks triton.
        extras.append(releases.unpack(python, "triton==3.7.1"))
    return extras


def _framework_extras(python: str, release: str, name: str) -> list[Path]:
    if name in releases.FRAMEWORK_WHEELS:
        return [releases.unpack(python, releases.FRAMEWORK_WHEELS[name])]
    if name == "slime":
        return [releases.unpack(python, releases.NUMPY_FOR_SLIME)]
    like = {"nemo_rl": "test_bridge.py", "ray": "test_ray.py"}
    return _loop_extras(python, release, like[name]) if name in like else []
