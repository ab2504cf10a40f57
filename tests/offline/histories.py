"""Writes a run's folder as the loops do, and spoils it."""

import argparse
import itertools
import os
import shutil

import torch
from states import common, flip, save, seal, tensors

from megatron_ckpt_fix.runtime.disk import ancestry
from megatron_ckpt_fix.runtime.paths import LATEST_TRAIN_STATE, TRACKER, TRAIN_STATE

SHARD = "__1_0.distcp"
_clock = itertools.count(1)


class History:
    """`style` is "lm", "bridge", "verl" or "legacy". Without `records`, stock has saved."""

    def __init__(self, root, *iterations, style="lm", records=True):
        self.root, self.style, self.records = root, style, records
        self._last, self._branch = None, "first"
        root.mkdir(exist_ok=True)
        for iteration in iterations:
            self.save(iteration)

    def folder(self, iteration, home=""):
        name = f"global_step_{iteration}" if self.style == "verl" else f"iter_{iteration:07}"
        return self.root / home / name

    def checkpoint(self, iteration, home=""):
        return self.folder(iteration, home) / ("actor/dist_ckpt" if self.style == "verl" else "")

    def resume(self, iteration, home=""):
        folder = self.checkpoint(iteration, home)
        self._last, self._branch = (folder, ancestry.read(folder)), f"branch{next(_clock)}"

    def save(self, iteration, home="", state=None, has_optimizer=True):
        folder, step = self.checkpoint(iteration, home), self.folder(iteration, home)
        shared = common([iteration], iteration, consumed_train_samples=4 * iteration)
        state = state or tensors(shape=(8, 8))
        if not has_optimizer:
            state, shared = {"w": state["w"]}, {"iteration": iteration}
        if self.style == "bridge":
            shared = {k: v for k, v in shared.items() if k != "args"} | {"checkpoint_version": 3}
        if self.style == "legacy":
            _save_legacy(folder, shared | state)
        elif self.records:
            seal(save(folder, state, shared))
        else:
            save(folder, state, shared)
        if self.style == "bridge":
            counts = {"step": iteration, "consumed_train_samples": 4 * iteration}
            torch.save({k: torch.tensor(v) for k, v in counts.items()}, folder / TRAIN_STATE)
            (folder / "run_config.yaml").write_text("model:\n  hidden_size: 8\n")
            shutil.copy(folder / TRAIN_STATE, step.parent / LATEST_TRAIN_STATE)
        if self.style == "verl":
            torch.save({"position": iteration}, step / "data.pt")
        (step.parent / TRACKER).write_text(str(iteration))
        now = next(_clock)
        if self.records:
            self._record(folder, now, has_optimizer)
        else:
            for path in (step, *step.rglob("*")):
                os.utime(path, (now, now))
        return step

    def spoil(self, iteration, home=""):
        """One bit of a tensor, which only a full read finds."""
        folder = self.checkpoint(iteration, home)
        path = folder / ("mp_rank_01/model_optim_rng.pt" if self.style == "legacy" else SHARD)
        part = tensors(shape=(8, 8))["w"][4:].view(torch.uint8).numpy().tobytes()
        flip(path, path.read_bytes().index(part))

    def tracked(self, home=""):
        """By each tracker that is there."""
        text, state = (self.root / home / name for name in (TRACKER, LATEST_TRAIN_STATE))
        found = {int(text.read_text())} if text.exists() else set()
        return found | ({int(torch.load(state)["step"])} if state.exists() else set())

    def _record(self, folder, now, has_optimizer):
        parent, before = self._last or (None, None)
        line = dict(before.line) if before else {}
        line[self._branch] = line.get(self._branch, 0) + 1
        record = ancestry.Record(line, self._branch, float(now), folder.name)._replace(
            parent=os.path.relpath(parent, folder) if parent else "",
            has_optimizer=has_optimizer,
            files=(TRAIN_STATE, "run_config.yaml") if self.style == "bridge" else (),
        )
        ancestry.write(folder, record)
        if self.style != "verl":
            ancestry.write_head(folder.parent, record)
        self._last = folder, record


def _save_legacy(folder, state):
    sizes = argparse.Namespace(tensor_model_parallel_size=2, use_distributed_optimizer=True)
    for rank in (folder / "mp_rank_00", folder / "mp_rank_01"):
        rank.mkdir(parents=True)
        torch.save(state | {"args": sizes}, rank / "model_optim_rng.pt")
        torch.save({"exp_avg": torch.ones(4)}, rank / "distrib_optim.pt")


def snapshot(root):
    """Every byte and every time of a change."""
    return {
        path: (
            path.lstat().st_mtime_ns,
            path.lstat().st_ctime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path in (root, *root.rglob("*"))
    }
