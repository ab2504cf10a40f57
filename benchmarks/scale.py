"""What the fixes add on one rank of a large job: `python benchmarks/scale.py [RANKS ...]`.

The ranks are simulated, and run the real functions on real files. Each has 1,000 tensors, a share
of the distributed optimizer's state, and 100 entries in the index. Taking the fingerprints and
writing the shards are left out: they do not depend on the ranks, and `save_and_load.py` has them.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import scale_load
import torch
from simulated_ranks import Costs, forked, simulate
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from megatron_ckpt_fix.runtime import components, log
from megatron_ckpt_fix.runtime.guard import announcing, saving
from megatron_ckpt_fix.runtime.guard.hooks import GuardedSave
from megatron_ckpt_fix.runtime.guard.packing import PlainSnapshot
from megatron_ckpt_fix.runtime.guard.snapshot import Snapshot
from megatron_ckpt_fix.runtime.guard.verdict import Intent
from megatron_ckpt_fix.runtime.joint_save import staging_of
from megatron_ckpt_fix.runtime.paths import CONFIG, INDEX
from megatron_ckpt_fix.runtime.storage.save import StagedSave
from megatron_ckpt_fix.runtime.storage.sealing import seal
from megatron_ckpt_fix.runtime.storage.written_index import watch_index

TENSORS, ENTRIES, TENSOR_PARALLEL = 1000, 100, 4
_STATE = components.MASTERS, components.FIRST_MOMENTS, components.SECOND_MOMENTS
_STREAMS = "python", "numpy", "torch", "device", "model-parallel-rng", "expert-parallel-rng"
_KIND = "8192x8192"


class Job:
    def __init__(self, ranks: int, stages: int, root: Path) -> None:
        self.ranks, self._shards, self._root = ranks, TENSOR_PARALLEL * stages, root
        self._folder, self._index = root / "iter_0000001", None
        item = io.BytesIO()
        torch.save(torch.zeros(4), item)
        self._item_size = item.tell()
        (root / "shard").write_bytes(item.getvalue() * ENTRIES)

    def save(self, rank: int) -> Callable[[], None]:
        """The lines that the fixes add to Megatron's `save`, around a stand-in for its writer."""
        snapshot, strategy = self._snapshot(rank), SimpleNamespace(backend="torch_dist")
        index = self._made_up_index() if rank == 0 else metadata.Metadata({}, storage_data={})
        results = [[WriteResult(item, 0, place) for item, place in index.storage_data.items()]]

        def run() -> None:
            staged = StagedSave.announce(self._folder, strategy)
            with mock.patch.object(saving, "fingerprint", lambda *_: snapshot):
                guarded = GuardedSave({}, self._folder)
            folder = staged.begin()
            with contextlib.suppress(FileExistsError):  # The last rank is run twice.
                os.link(self._root / "shard", folder / f"__{rank}_0.distcp")
            if rank == 0:
                writer = type("Writer", (), {"path": folder, "finish": lambda *_: None})()
                watch_index(writer)
                writer.finish(index, results)
                os.link(self._root / INDEX, folder / INDEX)
                Path(staging_of(folder), CONFIG).write_text("{}")
            seal(folder, strategy.backend)
            guarded.finish()
            staged.publish()

        return run

    def first_step(self, rank: int) -> Callable[[], None]:
        """The guard's part of a load: it reads its record, and compares in the first step."""
        snapshot: Any = SimpleNamespace(as_plain=functools.partial(dict, self._snapshot(rank)))
        intent = Intent(optimizer=True, scheduler=True, random=True, overrides=False)

        def run() -> None:
            origin = announcing.origin_of(self._folder, "")
            with mock.patch.object(log, "log_note") as noted:
                announcing.reduce_and_judge([announcing.Evidence(origin, snapshot, intent)])
            assert noted.call_args[0][0].startswith("resume verified")

        return run

    def _snapshot(self, rank: int) -> PlainSnapshot:
        replica, shard = divmod(rank, self._shards)
        stage, part = divmod(shard, TENSOR_PARALLEL)
        names, offset = _names(stage), (2048 * part, 0)
        sums = {(components.WEIGHTS, name, offset, rank): hash(name) % 2**64 for name in names}
        kinds = {(components.WEIGHTS, name): f"{_KIND} bfloat16" for name in names}
        # A slice of each bucket, or with few replicas a slice of every tensor that is left.
        held = names[replica % 30 :: min(30, self.ranks // self._shards)]
        for component, name in ((component, name) for name in held for component in _STATE):
            sums[component, name, offset, shard] = hash((component, name, rank)) % 2**64
            kinds[component, name] = f"{_KIND} float32"
        facts = {(components.STEPS, '{"step": 1000}'): held}
        for group in (0, 1):
            rates = json.dumps({"lr": 1e-4, "max_lr": 3e-4, "min_lr": 3e-5 * (group + 1)})
            settings = json.dumps({"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": group / 10})
            facts[components.RATES, rates] = facts[components.SETTINGS, settings] = held[group::2]
        snapshot = Snapshot([], {}).as_plain()
        snapshot["sums"], snapshot["kinds"], snapshot["facts"] = sums, kinds, facts
        snapshot["coordinates"] = [part, stage, 0, 0, 0]
        snapshot["random"] = {name: [f"{hash((name, rank)) % 2**64:016x}"] for name in _STREAMS}
        return snapshot

    def _made_up_index(self) -> metadata.Metadata:
        """As rank 0 has it on stock too."""
        one, entries, places = torch.Size([4]), {}, {}
        files = [f"__{rank}_0.distcp" for rank in range(self.ranks)]
        for number in range(ENTRIES):
            key, chunks = f"optimizer.distributed.bucket_{number}", []
            for rank, file in enumerate(files):
                chunks.append(metadata.ChunkStorageMetadata(torch.Size([4 * rank]), one))
                place = _StorageInfo(file, number * self._item_size, self._item_size)
                places[metadata.MetadataIndex(key, chunks[-1].offsets, rank)] = place
            whole = torch.Size([4 * self.ranks])
            entries[key] = metadata.TensorStorageMetadata(
                metadata.TensorProperties(), whole, chunks
            )
        index = metadata.Metadata(dict(entries), storage_data=places)
        if not (self._root / INDEX).exists():
            forked(lambda: (self._root / INDEX).write_bytes(pickle.dumps(index)))
        return index


@functools.cache
def _names(stage: int) -> list[str]:
    kinds = [f"decoder.layers.self_attention.linear_{number}.weight" for number in range(10)]
    return [f"{kinds[n % 10]}[{(stage * TENSORS + n) // 10}]" for n in range(TENSORS)]


def _row(label: str, ranks: int, costs: Costs) -> str:
    cells = [f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in costs[:2]]
    return f"| {label} | {ranks:,} | {' | '.join(cells)} | {costs.sent_megabytes:.1f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[100, 1000, 10_000])
    parser.add_argument("--stages", type=int, default=5, help="of the pipeline")
    given = parser.parse_args()
    if any(ranks % (TENSOR_PARALLEL * given.stages) for ranks in given.ranks):
        parser.error(f"the ranks must be a multiple of {TENSOR_PARALLEL} times the stages")
    print("| | Ranks | Rank 0 | Any other rank | Reduced |\n| --- | --- | --- | --- | --- |")
    for ranks in given.ranks:
        with tempfile.TemporaryDirectory() as root:
            job = Job(ranks, given.stages, Path(root))
            print(_row("A first save", ranks, simulate(ranks, job.save)), flush=True)
            print(_row("The guard at a load", ranks, simulate(ranks, job.first_step)), flush=True)
            for label, (seconds, megabytes) in scale_load.measure(ranks, Path(root)).items():
                cell = f"{seconds:+.2f} s, {megabytes:+.0f} MB"
                print(f"| The {label} | {ranks:,} | {cell} | {cell} | |", flush=True)


if __name__ == "__main__":
    main()
