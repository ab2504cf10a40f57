"""`megatron_ckpt_fix.pytorch` beside bare `dcp.save` and `dcp.load`, under FSDP2.

The variants take turns in new processes, with the page cache warm. Each loads into a fresh
optimizer. For that, `dcp` needs `get_state_dict` and `set_state_dict`, so those are timed with it.
"dcp's call alone" leaves them out, and so finds the optimizer's state allocated and written to.
"""

import argparse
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
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from megatron_ckpt_fix import pytorch
from megatron_ckpt_fix.selftest.launch import Launcher
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

_DCP, _CALL = "dcp", "dcp's call alone"
_VARIANTS = {_DCP: "all", "no guard": "guard", "ours": ""}
_SIZES = {50: (289, 9), 500: (913, 6)}  # By megabytes, the width that gives them, and rounds.
_LAYERS = 50
_INNER = "PLAIN_PREPARED"


class _Times(NamedTuple):
    cpu: float
    wall: float


def _since(start: _Times | None = None) -> _Times:
    cpu, wall = start or (0, 0)
    return _Times(time.process_time() - cpu, time.perf_counter() - wall)


def _measure(width: int, folder: Path, variant: str, is_save: bool) -> dict[str, _Times]:
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(_LAYERS)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    if is_save:
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
    dist.barrier()
    start = _since()
    if variant != _DCP:
        call: Any = pytorch.save if is_save else pytorch.load
        call(folder, model, optimizer)
        return {variant: _since(start)}
    weights, moments = get_state_dict(model, optimizer)
    call = state_dict_saver.save if is_save else state_dict_loader.load
    called = _since()
    call({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    alone = _since(called)
    if not is_save:
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return {_DCP: _since(start), _CALL: alone}


def _best(width: int, ranks: int, rounds: int) -> dict[tuple[bool, str], _Times]:
    """The CPU time of all ranks, and the wall time of the slowest. Noise only adds to them."""
    names = list(_VARIANTS)
    costs: dict[tuple[bool, str], list[_Times]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        launcher, folder = Launcher("torch", False, Path(scratch), True), Path(scratch, "c")
        for variant in (names[(r + n) % 3] for r in range(rounds) for n in range(3)):
            for is_save in (True, False):
                work = functools.partial(_measure, width, folder, variant, is_save)
                found = launcher.run(work, ranks, _VARIANTS[variant], "run")
                for name in found[0]:
                    cpu, wall = zip(*(each[name] for each in found), strict=True)
                    costs[is_save, name].append(_Times(sum(cpu), max(wall)))
            shutil.rmtree(folder)
    return {key: _Times(*map(min, zip(*each, strict=True))) for key, each in costs.items()}


def _report(options: argparse.Namespace) -> None:
    gc.freeze()
    columns = _CALL, "no guard", "ours"
    print("Each cell has CPU time and wall time.")
    print(f"| Size | Ranks | | {_DCP} | {' | '.join(columns)} |")
    print("| --- " * (4 + len(columns)) + "|")
    for megabytes in options.sizes:
        width, rounds = _SIZES[megabytes]
        for ranks in options.ranks:
            best = _best(width, ranks, options.rounds or rounds)
            for is_save in (True, False):
                cpu, wall = best[is_save, _DCP]
                others = (best[is_save, name] for name in columns)
                row = [f"{megabytes} MB", str(ranks), "save" if is_save else "load"]
                row += [f"{cpu:.2f} s, {wall:.2f} s"]
                row += [f"{each.cpu / cpu:.2f}x, {each.wall / wall:.2f}x" for each in others]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, choices=_SIZES, default=list(_SIZES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int)
    chosen = parser.parse_args()
    if _INNER not in os.environ:
        env = os.environ | ENVIRONMENT | {"PYTHONWARNINGS": "ignore", _INNER: "1"}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=env, check=False).returncode)
    _report(chosen)
