"""What Linux counts of this process."""

import contextlib
import re
import resource
from pathlib import Path


def cpu_seconds() -> float:
    """With those of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def family_cpu_seconds() -> float:
    """Also with the children that still run, such as the manager of a writer's queue."""
    import psutil

    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])  # Its own, and those of its children.
    return seconds + cpu_seconds()


def resident_megabytes() -> float:
    return _field("status", "VmRSS") / 1024


def peak_megabytes() -> float:
    return _field("status", "VmHWM") / 1024


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def bytes_read() -> int:
    return _field("io", "rchar")


def _field(file: str, name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())
    assert found
    return int(found[1])
