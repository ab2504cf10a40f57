"""Unzips the wheels into the scratch folder, which needs no pip and changes no installation."""

import importlib.util
import json
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

from ..layout import FALLBACKS, MANIFEST, PACKAGES, ROOT, WHEELS
from . import Result


def run(folder: Path, deadline: float, root: Path = ROOT) -> Result:
    manifest = json.loads((root / MANIFEST).read_text())
    wanted = f"Python {manifest['python']} on {manifest['architecture']}"
    found = "Python {}.{} on {}".format(*sys.version_info[:2], platform.machine())
    if wanted != found:
        return Result("measured", "", {}, [f"the wheels are for {wanted}, and this is {found}"])
    fallbacks = sorted((root / FALLBACKS).glob("*.whl"))
    unneeded = [wheel for wheel in fallbacks if _machine_has(wheel)]
    needed = sorted({*(root / WHEELS).glob("*.whl"), *fallbacks} - {*unneeded})
    for wheel in needed:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder.parent / PACKAGES)
    hidden = _hide_broken(folder.parent / PACKAGES)
    figures = {
        "hidden": hidden,
        "from_the_bundle": ["==".join(wheel.name.split("-")[:2]) for wheel in needed],
        "from_the_machine": [wheel.name.split("-")[0] for wheel in unneeded],
    }
    summary = f"{len(needed)} packages are the bundle's, and {len(unneeded)} the machine's own"
    return Result("measured", summary, figures, [])


def _machine_has(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        paths = [name.partition("/") for name in archive.namelist()]
    packages = [top for top, _, rest in paths if rest == "__init__.py" and top[0] != "_"]
    # An empty folder of that name would import too, but has no file.
    code = "; ".join(f"import {package}; {package}.__file__.strip()" for package in packages)
    return not _error_of(code)


def _hide_broken(packages: Path) -> dict[str, str]:
    """Megatron does without it, but not if its import raises, as it does without its kernels."""
    name = "transformer_engine"
    if not (importlib.util.find_spec(name) and (error := _error_of(f"import {name}.pytorch"))):
        return {}
    (packages / f"{name}.py").write_text(f"raise ImportError({error!r})\n")
    return {name: error}


def _error_of(code: str) -> str:
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last_line = done.stderr.strip().rpartition("\n")[2]
    return (last_line or f"status {done.returncode}") if done.returncode else ""
