"""`convert` beside `cp`, as whole commands, and its memory on checkpoints of awkward shapes.

The timed checkpoint is a real job's. The page cache is warm, and each time is the best of several
rounds, in which the commands take turns.
"""

import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

from offline import _OURS, _SHAPES, Command, _megabytes, _seconds

_ROUNDS = 5
_HUGE = 16384, 16384  # Each of its three states has 1 GiB.
_CHUNKS = 100_000


def _save(folder: Path) -> None:
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job
    from megatron_ckpt_fix.selftest.scenarios import Scenario

    job = Job(Scenario("benchmark", "native", shape=_SHAPES[-1], tp=2), seed=1)
    job.train_step(1)
    saving.save(job, folder)


def _write_mapped(folder: Path, tensors: int, shape: tuple[int, int]) -> None:
    """One bucket, with one chunk for each state of each tensor."""
    import torch

    from megatron_ckpt_fix.runtime.disk import layout_map, sidecar
    from megatron_ckpt_fix.runtime.disk.boxes import Box
    from tools import synthetic

    box, name = Box.all_of(shape), "optimizer.distributed.dp_group_idx_0"
    weights, keys = torch.rand(shape), [f"w{number}" for number in range(tensors)]
    pieces = [synthetic.Piece((n * box.size,), weights.flatten()) for n in range(tensors)]
    entries: dict[str, object] = dict.fromkeys(keys, weights.bfloat16())
    for state in ("param", "exp_avg", "exp_avg_sq"):
        key = f"{name}.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.{state}"
        entries[key] = synthetic.Sharded((tensors * box.size,), pieces)
    entries[f"{name}.optimizer/shard_0_1"] = {"param_groups": [{"step": 1}]}
    synthetic.write(folder, entries, {"optimizer": {"param_state_sharding_type": "dp_reshardable"}})
    runs = [layout_map.Run((0, 0), n * box.size, key, box, 0, False) for n, key in enumerate(keys)]
    buckets, shapes = {(0, 0): tensors * box.size}, dict.fromkeys(keys, box.shape)
    shard = layout_map.ShardMap(name, buckets, shapes, frozenset(), runs, [])
    (folder / layout_map.file_name(name)).write_bytes(layout_map.encode(shard))
    sidecar.write(folder, {path.name: sidecar.describe(path) for path in folder.iterdir()})


def _prepare(scratch: Path) -> None:
    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher

    machine.prepare("native", False)
    launcher = Launcher("native", False, scratch, True, 600)
    launcher.run(functools.partial(_save, scratch / "mapped"), 2, "", "save")
    ours = shutil.ignore_patterns("ckpt_*")
    shutil.copytree(scratch / "mapped", scratch / "unmapped", ignore=ours, copy_function=os.link)
    _write_mapped(scratch / "one huge tensor", 1, _HUGE)
    _write_mapped(scratch / f"{_CHUNKS:,} chunks", _CHUNKS // 4, (8, 8))


def _size(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e6:,.0f} MB"


def _report(top: Path) -> None:
    output = top / "output"

    def cleared(command: Command) -> Command:
        shutil.rmtree(output, ignore_errors=True)
        os.sync()  # So that no command pays for the writes of another.
        return command

    copy = ["cp", "-r", "--reflink=never", top / "mapped", output]
    ours: dict[str, Command] = {
        "convert": [*_OURS, "convert", top / "mapped", output],
        "convert, without a map": [*_OURS, "convert", top / "unmapped", output],
        "convert --weights-only": [*_OURS, "convert", top / "mapped", output, "--weights-only"],
    }
    durable = ["sh", "-c", '"$@" && sync', "sh", *copy]
    best: dict[str, float] = {}
    for _ in range(_ROUNDS):
        for name, command in ({"cp": copy, "cp and sync": durable} | ours).items():
            best[name] = min(best.get(name, 1e9), _seconds(cleared(command)))
    print(f"A job's checkpoint, {_size(top / 'mapped')}")
    for name, seconds in best.items():
        memory = f", {_megabytes(cleared(ours[name])):.0f} MB" if name in ours else ""
        print(f"  {name}: {seconds:.2f} s, {seconds / best['cp']:.1f} times cp{memory}", flush=True)
    for folder in (top / "one huge tensor", top / f"{_CHUNKS:,} chunks"):
        command = [*_OURS, "convert", folder, output]
        seconds, peak = _seconds(cleared(command)), _megabytes(cleared(command))
        print(f"{folder.name}, {_size(folder)}: {seconds:.2f} s, {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        _prepare(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            _seconds([sys.executable, __file__, scratch])
            _report(Path(scratch))
