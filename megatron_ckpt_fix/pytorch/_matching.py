"""Pairs a model's state with a checkpoint's, and refuses whatever does not fit."""

import copy
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..runtime.errors import CheckpointFixError
from ..runtime.wording import some_of
from ._job import Job
from ._names import Prefixes, renaming, under
from ._optimizers import live_parameters
from ._shards import allocate_like, as_bytes
from ._sources import InShards, Saved, SavedState

Pairs = list[tuple[torch.Tensor, Saved]]


class Pairing:
    """Making one changes nothing."""

    def __init__(
        self, job: Job, live: dict[str, Any], checkpoint: SavedState, keep: Prefixes, grow: Prefixes
    ) -> None:
        found = checkpoint.weights()
        saved = {name: found[key] for key, name in renaming(found, live).items()}
        self._job, self._saved = job, saved
        self.kept = under(keep, {*live, *job.objects, *saved}, "keep")
        self.growing = under(grow, live, "grow")
        for tie in job.ties():
            self._join(tie, checkpoint)
        left_out = self.kept.union(checkpoint.common.get("frozen", ())) - (saved.keys() - self.kept)
        wanted = {*live, *job.objects} - left_out
        shared = [name for name in live if name in wanted and name in saved]
        misshapen = [n for n in shared if not self._fits(n, _shape(saved[n]), live[n].shape)]
        problems = {
            "Missing from the checkpoint": wanted - saved.keys(),
            "Not in the model": saved.keys() - wanted - left_out,
            "Of another shape": [
                f"{n} (saved {_shape(saved[n])}, the model's {list(live[n].shape)})"
                for n in misshapen
            ],
        }
        if listed := [f"{title}: {some_of(names)}." for title, names in problems.items() if names]:
            raise CheckpointFixError(
                f"{checkpoint.path} does not fit the model, which is unchanged. {' '.join(listed)} "
                "List in `keep` the names that should keep their current values, and in `grow` "
                "those that may be larger than the saved ones"
            )
        self.grown = {name for name in shared if saved[name].shape != live[name].shape}
        self.cast = [name for name in shared if saved[name].dtype != live[name].dtype]
        self.objects = {name: copy.deepcopy(saved[name]) for name in job.objects if name in wanted}
        self.weights: Pairs = list({id(live[n]): (live[n], saved[n]) for n in shared}.values())

    def allocate(self, state: dict[str, Any]) -> Pairs:
        """Puts a new tensor in the place of each saved one, and pairs the two."""
        pairs: Pairs = []
        for name, param in live_parameters(self._job).items():
            entries = {} if name in self.kept else state["state"].get(name, {})
            for kind, saved in entries.items():
                if isinstance(saved, InShards) or (isinstance(saved, torch.Tensor) and saved.ndim):
                    entries[kind] = self._state_like(name, kind, param, saved)
                    pairs.append((entries[kind], saved))
                else:
                    entries[kind] = copy.deepcopy(saved)
        return pairs

    def _state_like(self, name: str, kind: str, param: torch.Tensor, saved: Saved) -> torch.Tensor:
        weight = self._saved.get(name, param)
        dtype = param.dtype if saved.dtype == weight.dtype else saved.dtype
        if saved.shape == weight.shape:
            return allocate_like(param, dtype, zeros=name in self.grown)
        is_moment = kind in ("exp_avg", "exp_avg_sq", "momentum_buffer")
        if is_moment or isinstance(param, DTensor) or name in self.grown:
            raise CheckpointFixError(
                f"the optimizer's {kind} of {name} was saved as {list(saved.shape)}, which does "
                f"not fit a parameter of {list(param.shape)}"
            )
        return torch.empty(saved.shape, dtype=dtype, device=param.device)

    def _fits(self, name: str, saved: list[int] | None, live: torch.Size) -> bool:
        if saved is None or len(saved) != len(live) or name not in self.growing:
            return saved == list(live)
        return all(old <= new for old, new in zip(saved, live, strict=True))

    def _join(self, tie: list[str], checkpoint: SavedState) -> None:
        """One name of a tied weight stands for all, as in Hugging Face's files."""
        for chosen in (self.kept, self.growing):
            if chosen.intersection(tie):
                chosen.update(tie)
        present = [self._saved[name] for name in tie if name in self._saved]
        if not present or tie[0] in self.kept:
            return
        is_known = any(set(tie) <= set(each) for each in checkpoint.common.get("ties", ()))
        if not (is_known or all(_equal(checkpoint, present[0], other) for other in present[1:])):
            raise CheckpointFixError(
                f"the model ties {some_of(tie)}, which differ in {checkpoint.path}"
            )
        self._saved.update(dict.fromkeys(tie, present[0]))


def _shape(saved: Any) -> list[int] | None:
    return list(saved.shape) if isinstance(saved, Saved) else None


def _equal(checkpoint: SavedState, *both: Saved) -> bool:
    pairs = [(torch.empty(each.shape, dtype=each.dtype, device="cpu"), each) for each in both]
    checkpoint.fill(pairs)
    return torch.equal(*(as_bytes(tensor) for tensor, _ in pairs))
