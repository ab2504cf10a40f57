"""The one list of supported releases, and their unmodified wheels."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

PYTHON = {
    "0.13.1": "3.11",
    "0.14.0": "3.11",
    "0.15.3": "3.11",
    "0.16.1": "3.11",
    "0.17.1": "3.12",
    "0.18.2": "3.12",
    "0.19.2": "3.12",
    "0.20.1": "3.12",
    "0.21.0": "3.12",
}
DEFAULT = "0.16.1"  # The one that the Makefile installs into .venv.
NEWEST = list(PYTHON)[-1]
WITH_SERIES = ("0.16.1", "0.21.0")
SHARED = ("torch==2.13.0", "numpy", "packaging", "pyyaml", "einops", "safetensors")
# What a release requires and the shared environment is not.
ALSO = {release: ["numpy==1.26.4"] for release in ("0.13.1", "0.14.0", "0.15.3")}
TOO_OLD = "0.12.3"
TRANSFORMER_ENGINE = "transformer-engine==2.21.0"
# Its FusedAdam gives an empty group no step, as Apex's.
OLDER_TRANSFORMER_ENGINE = "transformer-engine==2.12.0"
# The Megatron-Bridge that goes with a release, and a transformers that it accepts.
BRIDGE = {
    "0.16.1": ("0.3.1", "4.57.6"),
    "0.17.1": ("0.4.2", "5.3.0"),
    "0.19.2": ("0.6.2", "5.12.1"),
    "0.21.0": ("0.8.0", "5.23.0"),
}
WITH_MEGATRON_LM = ("0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0")
WITH_MOST_LOOP_FAULTS = "0.19.2"
WITH_PRETRAINED = "0.19.2"  # The rotary embedding of 0.21.0 needs a real GPU.
BUNDLED = "0.19.2"  # The newest that saves asynchronously without nvidia-resiliency-ext.
WITH_MANIFEST = "0.21.0"
# The nvidia-resiliency-ext that a release names. From 0.20.1 it alone saves asynchronously.
RESILIENCY = {"0.19.2": "0.6.0", "0.20.1": "0.7.0", "0.21.0": "0.7.1"}
MUON = ("emerging-optimizers==0.3.0", "absl-py")  # For Python 3.12.
WITH_RAY = {"0.19.2": "ray==2.61.0"}
# The releases that each file of tests/frameworks runs on. CI runs on the first.
FRAMEWORKS = {
    "verl": ("0.19.2", "0.18.2", "0.16.1"),  # Its asynchronous save needs 0.16.1 or older.
    "swift": ("0.19.2", "0.16.1"),
    "slime": ("0.16.1",),  # Only for the environment: slime has its own Megatron-LM.
    "nemo_rl": ("0.19.2",),
    "skyrl": ("0.18.2",),  # It imports a module that 0.19.2 has dropped.
    "ray": ("0.19.2",),
}
FRAMEWORK_WHEELS = {"verl": "verl==0.9.1", "swift": "ms-swift==4.6.0"}
NUMPY_FOR_SLIME = "numpy==1.26.4"
STORAGE_CLIENT = "multi-storage-client==1.7.0"
OLD_TORCH = "pytorch=2.8.0=cpu_generic*"  # conda-forge's: PyPI has only a CUDA build of 3 GB.

REPOSITORY = Path(__file__).resolve().parents[1]

# The wheels of nvidia-resiliency-ext want a recent C library, for a part that we do not use.
_RECENT_LINUX = "--platform", f"manylinux_2_39_{platform.machine()}"
_WHEELS_ONLY = "--only-binary", ":all:"


def unpack(python: str, requirement: str) -> Path:
    """A folder that holds the wheel alone, without its dependencies."""
    return _install(python, requirement, "wheels", "--no-deps")


def unpack_resiliency(python: str, release: str) -> list[Path]:
    if release not in RESILIENCY:
        return []
    wheel = f"nvidia-resiliency-ext=={RESILIENCY[release]}"
    return [_install(python, wheel, "wheels", "--no-deps", *_RECENT_LINUX, *_WHEELS_ONLY)]


def unpack_source(python: str, release: str) -> Path:
    """The wheel of megatron-core, only to be read, so that any Python will do."""
    return _source(python, release, f"megatron-core=={release}")


def unpack_bridge_source(python: str, release: str) -> Path:
    """Likewise for the Megatron-Bridge that goes with a release of megatron-core."""
    return _source(python, release, f"megatron-bridge=={BRIDGE[release][0]}")


def unpack_resiliency_source(python: str, release: str) -> Path:
    wheel = f"nvidia-resiliency-ext=={RESILIENCY[release]}"
    return _source(python, release, wheel, *_RECENT_LINUX)


def _source(python: str, release: str, requirement: str, *options: str) -> Path:
    foreign = "--python-version", PYTHON[release], "--ignore-requires-python", *_WHEELS_ONLY
    return _install(python, requirement, "sources", *foreign, "--no-deps", "--no-compile", *options)


def install_apart(python: str, requirement: str, *others: str) -> Path:
    """A folder that holds these and their dependencies, and is named after the first."""
    return _install(python, requirement, f"extras-{Path(python).parents[1].name}", *others)


def _install(python: str, requirement: str, kind: str, *options: str) -> Path:
    folder = REPOSITORY / ".nox" / kind / requirement.replace("==", "-")
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.{os.getpid()}")
        install = [python, "-m", "pip", "install", "--quiet", "--target", str(partial)]
        subprocess.run([*install, *options, requirement], check=True)
        if folder.exists():  # Another test process was faster.
            shutil.rmtree(partial)
        else:
            partial.rename(folder)
    return folder


if __name__ == "__main__":
    print(unpack(sys.executable, TRANSFORMER_ENGINE))
