"""What this machine has, and whether every fix fits what it has."""

import os
import platform
import shutil
import traceback
from pathlib import Path
from typing import Any

from megatron_ckpt_fix.diagnosis import diagnose
from megatron_ckpt_fix.runtime import settings

from . import Result
from .ranks import ADAM, FIXED, Place, find_place, make_launcher


def run(folder: Path, deadline: float) -> Result:
    place = find_place()
    import torch

    try:
        figures, problems = _of_megatron(place, folder)
    except Exception as error:  # Then the rest is needed all the more.
        traceback.print_exc()
        figures, problems = {"versions": {}}, [f"Megatron does not start: {error!r}"]
    nccl = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else None
    figures["versions"] |= {
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "nccl": nccl and ".".join(map(str, nccl)),
    }
    hardware = {
        "device": place.device,
        "backend": place.backend,
        "ranks": place.ranks,
        "gpus": _gpus() if place.on_gpu else [],  # It starts CUDA, so it comes after the forks.
        "cpus": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "free_disk_mb": shutil.disk_usage(folder).free // 10**6,
    }
    return Result("measured", f"the steps run with {place}", hardware | figures, problems)


def _of_megatron(place: Place, folder: Path) -> tuple[dict[str, Any], list[str]]:
    from megatron_ckpt_fix.selftest import machine

    forks = make_launcher(place, folder).fork
    os.environ[settings.DISABLE] = FIXED
    diagnosis = diagnose()
    adam = machine.prepare(ADAM, place.on_gpu)
    figures = {"versions": diagnosis.versions, "adam": adam, "ranks_are_forked": forks}
    return figures, diagnosis.problems


def _gpus() -> list[dict[str, Any]]:
    import torch

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        {
            "name": gpu.name,
            "capability": f"{gpu.major}.{gpu.minor}",
            "memory_mb": gpu.total_memory // 10**6,
        }
        for gpu in found
    ]
