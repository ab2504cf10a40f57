"""`make bundle`: writes the folder that is carried to a GPU machine."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import releases
from .layout import FALLBACKS, LOOP, MANIFEST, WHEELS

_MOST_BYTES = 50_000_000
_PYTHON = releases.PYTHON[releases.BUNDLED]
_PROJECT_FILES = "pyproject.toml", "README.md", "LICENSE", "NOTICE"
_SCRIPT = """\
import sys

sys.dont_write_bytecode = True  # Not even that is written into this machine's Python.

if __name__ == "__main__":
    from bundle.main import main

    sys.exit(main())
"""


def build(folder: Path, architecture: str) -> None:
    here = Path(__file__).parent
    ignored = shutil.ignore_patterns("__pycache__", Path(__file__).name)
    shutil.copytree(here, folder / here.name, ignore=ignored)
    shutil.copy(releases.REPOSITORY / "examples" / LOOP, folder)
    (folder / "run.py").write_text(_SCRIPT)

    ours = _build_our_wheel(folder / WHEELS)
    _download(folder / WHEELS, architecture, "--no-deps", f"megatron-core=={releases.BUNDLED}")
    others = [each for each in releases.SHARED if not each.startswith("torch==")]
    _download(folder / FALLBACKS, architecture, str(ours), *others)
    (folder / FALLBACKS / ours.name).unlink()  # It was named for its dependencies.

    manifest = {"python": _PYTHON, "architecture": architecture, "commit": _commit()}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def _build_our_wheel(wheels: Path) -> Path:
    """From a copy, since setuptools would also pack what an earlier build has left."""
    with tempfile.TemporaryDirectory() as copy:
        for name in _PROJECT_FILES:
            shutil.copy(releases.REPOSITORY / name, copy)
        shutil.copytree(releases.REPOSITORY / "megatron_ckpt_fix", Path(copy, "megatron_ckpt_fix"))
        _pip("wheel", "--no-deps", "--wheel-dir", str(wheels), copy)
    (wheel,) = wheels.iterdir()
    return wheel


def _download(folder: Path, architecture: str, *arguments: str) -> None:
    platforms = (f"--platform=manylinux{tag}_{architecture}" for tag in ("_2_28", "2014"))
    foreign = "--only-binary=:all:", f"--python-version={_PYTHON}", *platforms
    _pip("download", "--dest", str(folder), *foreign, *arguments)


def _pip(*arguments: str) -> None:
    quiet = "--quiet", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", *quiet, *arguments], check=True)


def _commit() -> str | None:
    command = "git", "-C", str(releases.REPOSITORY), "describe", "--always", "--dirty"
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bundle", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architecture", choices=("x86_64", "aarch64"), default="x86_64")
    options = parser.parse_args()
    target: Path = options.folder
    if target.exists() and not (target / MANIFEST).is_file():
        parser.error(f"{target} exists and is no bundle, so it is not replaced")
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch, "bundle")
        build(new, options.architecture)
        size = sum(file.stat().st_size for file in new.rglob("*") if file.is_file())
        if size >= _MOST_BYTES:
            sys.exit(f"the bundle has {size:,} bytes, and must stay under {_MOST_BYTES:,}")
        if target.exists():
            shutil.rmtree(target)
        shutil.copytree(new, target)
    print(f"{target} has {size / 1e6:.1f} MB. On the GPU machine: python3 {target}/run.py")


if __name__ == "__main__":
    main()
