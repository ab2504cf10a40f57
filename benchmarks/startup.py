"""What delivery costs: the import alone, beside Megatron's own import, and the patch command."""

import compileall
import importlib.util
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ALONE = """
import time
start = time.perf_counter()
import megatron_ckpt_fix
print(time.perf_counter() - start)
"""

# Two imports of Megatron differ by more than we add, so both parts are timed in one process.
_BESIDE_STOCK = """
import time
start = time.perf_counter()
import megatron.core.optimizer
middle = time.perf_counter()
import megatron_ckpt_fix
end = time.perf_counter()
assert "applied" in megatron_ckpt_fix.status().values()
print(middle - start, end - middle)
"""


def _medians(code: str, runs: int, folder: str) -> list[float]:
    command = [sys.executable, "-B", "-W", "ignore", "-c", code]
    outputs = (subprocess.check_output(command, text=True, cwd=folder) for _ in range(runs))
    columns = zip(*(map(float, out.splitlines()[-1].split()) for out in outputs), strict=True)
    return [statistics.median(column) for column in columns]


def _patch_seconds() -> float:
    spec = importlib.util.find_spec("megatron.core")
    assert spec and spec.origin
    with tempfile.TemporaryDirectory() as tree:
        shutil.copytree(Path(spec.origin).parents[1], Path(tree, "megatron"))
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "megatron_ckpt_fix", "patch", tree])
        return time.perf_counter() - start


def _report_imports(folder: str, label: str) -> None:
    (alone,) = _medians(_ALONE, 21, folder)
    print(f"{label}: import megatron_ckpt_fix: {alone * 1000:.0f} ms (target: under 50)")
    stock, ours = _medians(_BESIDE_STOCK, 7, folder)
    print(
        f"{label}: importing and applying every fix: {ours * 1000:.0f} ms, {ours / stock:.1%} of "
        f"import megatron.core.optimizer at {stock:.2f} s (target: under 3%)"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(__file__).parents[1] / "megatron_ckpt_fix"
        shutil.copytree(package, Path(folder, package.name), ignore=lambda *_: ["__pycache__"])
        _report_imports(folder, "from source")
        compileall.compile_dir(folder, quiet=1)
        _report_imports(folder, "with bytecode, as pip installs it")
    patch = statistics.median(_patch_seconds() for _ in range(5))
    print(f"megatron-ckpt-fix patch TREE: {patch:.2f} s (target: under 2)")


if __name__ == "__main__":
    main()
