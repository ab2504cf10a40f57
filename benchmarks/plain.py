"""CPU time of `megatron_ckpt_fix.pytorch` beside bare `dcp.save` and `dcp.load`, under FSDP2.

The variants take turns in new processes, with the page cache warm. Only the two bare calls are
timed for "bare". "recipe" adds the `get_state_dict` and `set_state_dict` that they need.
"""

import functools
import gc
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from megatron_ckpt_fix import pytorch
from megatron_ckpt_fix.selftest.launch import Launcher
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

_VARIANTS = {"bare": "all", "no guard": "guard", "ours": ""}
_SIZES = (50, 289, 9), (500, 913, 6)  # Megabytes, the width that gives them, and rounds.
_LAYERS = 50


def _measure(width: int, folder: Path, variant: str, is_save: bool) -> dict[str, float]:
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(_LAYERS)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    if is_save:
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
    dist.barrier()
    start = time.process_time()
    if variant != "bare":
        call: Any = pytorch.save if is_save else pytorch.load
        call(folder, model, optimizer)
        return {variant: time.process_time() - start}
    weights, moments = get_state_dict(model, optimizer)
    call = state_dict_saver.save if is_save else state_dict_loader.load
    called = time.process_time()
    call({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    bare = time.process_time() - called
    if not is_save:
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return {"bare": bare, "recipe": time.process_time() - start}


def _report() -> None:
    gc.freeze()
    names, columns = list(_VARIANTS), ("recipe", "no guard", "ours")
    print(f"| Size | Ranks | | bare | {' | '.join(columns)} |")
    for megabytes, width, rounds in _SIZES:
        for ranks in (1, 2):
            costs: dict[tuple[bool, str], list[float]] = defaultdict(list)
            with tempfile.TemporaryDirectory() as scratch:
                launcher, folder = Launcher("torch", False, Path(scratch), True), Path(scratch, "c")
                for variant in (names[(r + n) % 3] for r in range(rounds) for n in range(3)):
                    for is_save in (True, False):
                        work = functools.partial(_measure, width, folder, variant, is_save)
                        found = launcher.run(work, ranks, _VARIANTS[variant], "run")
                        for name in found[0]:
                            costs[is_save, name].append(sum(each[name] for each in found))
                    shutil.rmtree(folder)
            for is_save in (True, False):
                bare = min(costs[is_save, "bare"])  # Noise only adds.
                cells = " | ".join(f"{min(costs[is_save, name]) / bare:.2f}" for name in columns)
                kind = "save" if is_save else "load"
                print(f"| {megabytes} MB | {ranks} | {kind} | {bare:.2f} s | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        _report()
    else:
        env = os.environ | ENVIRONMENT | {"PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, __file__, "report"], env=env, check=True)
