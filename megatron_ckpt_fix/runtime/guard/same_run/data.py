"""Describes and compares the samples that a loop will read next, without moving its loader."""

import sys
from typing import Any

from ... import kinds
from ...wording import some_of
from ..loop_progress import Loop, Progress
from . import harmless, order, samples
from .findings import Findings
from .isolation import Unreadable, in_a_fork, reason_of
from .options import option
from .order import Source
from .settings import Run, changes

NO_LOADER = "no loader of Megatron's feeds this job"
NO_TRAINING = "no training follows"

_NEXT = range(4)
_AHEAD = (8, 64, 4096, 262144)  # A blend with other weights may well begin alike.
_LAST = range(-4, 0)  # For a run that has read all its data, and is then made longer.
_IN_ORDER = ("MegatronPretrainingSampler", "HybridCPMegatronPretrainingSampler")
_SHUFFLING = ("MegatronPretrainingRandomSampler", "MegatronPretrainingBatchSampler")
_MOST_SHUFFLED = 5_000_000  # These samplers list all indices first, while the other ranks wait.


def note_loader(batches: Any, loader: Any) -> None:
    """The iterator carries the note, so that the two have one lifetime."""
    sampler = getattr(loader, "batch_sampler", None)
    if type(sampler).__name__ in _IN_ORDER + _SHUFFLING and hasattr(batches, "__dict__"):
        batches.ckpt_fix_source = order.source_of(loader)


def describe(loop: Loop, progress: Progress, resumed: bool) -> Run:
    """Only the first data-parallel rank of a stage reads samples, and it reads the others' too."""
    if not loop.trains:
        return {"data_unread": NO_TRAINING}
    stages = loop.batches if isinstance(loop.batches, list) else [loop.batches]
    source = next(filter(None, (getattr(each, "ckpt_fix_source", None) for each in stages)), None)
    if not source or getattr(source.sampler, "data_parallel_rank", None) or _tensor_parallel_rank():
        return {}
    if resumed and progress.may_be_moved:
        return {"data_unread": "an option moves the position"}
    if progress.iteration in (option(loop.options, "phase_transition_iterations") or ()):
        return {"data_unread": "a new phase begins"}
    try:
        return {"data": _read(source, loop, progress)}
    except Exception as error:
        return {"data_unread": reason_of(error)}


def compare(saved: Run, live: Run, findings: Findings) -> bool:
    """Whether the samples could be compared."""
    if "data" not in live or "data" not in saved:
        lacking, reason = (saved, "not recorded") if "data" in live else (live, NO_LOADER)
        findings.left_out.append(f"data ({lacking.get('data_unread', reason)})")
        return False
    before, now = saved["data"], live["data"]
    outcomes = _outcomes(before["next"], now["next"])
    which = "the next samples are not those that the saving job would have read"
    if not outcomes:
        outcomes = _outcomes(before["last"], now["last"])
        which = "the samples before this point are not those that the saving job has read"
    if not outcomes:
        findings.left_out.append("data (the two jobs have no sample to compare)")
    elif all(outcomes):
        findings.equal.append("data")
    else:
        findings.add_difference(kinds.DATA, f"data: {which} ({_causes(saved, live)})")
    return bool(outcomes)


def _read(source: Source, loop: Loop, progress: Progress) -> dict[str, Any]:
    dataset, sampler = source.dataset, source.sampler
    consumed = progress.samples or 0
    moved = consumed - (loop.start.samples or 0)
    if size := order.samples_per_step(sampler):  # Whatever the loop counts, as in a ramp-up.
        moved = (progress.iteration - loop.start.iteration) * size
    identity = {"dataset": type(dataset).__name__, "number of samples": sampler.total_samples}
    if type(sampler).__name__ in _SHUFFLING:
        if sampler.total_samples > _MOST_SHUFFLED:
            raise Unreadable(f"its loader shuffles over {_MOST_SHUFFLED:,} samples")
        identity["micro batch size"] = sampler.micro_batch_size
        identity["data-parallel size"] = sampler.data_parallel_size
        following = in_a_fork(lambda: _of_shuffled(source, moved))
        return {"identity": identity, "next": following, "last": {}}
    first, left = sampler.consumed_samples + moved, _planned(loop.options) - consumed
    offsets = [*_LAST, *_NEXT, *(offset for offset in _AHEAD if offset < left)]
    indices = {at: first + at for at in offsets if 0 <= first + at < sampler.total_samples}
    if samples.is_pure(dataset):
        found = [(at, samples.fingerprint(dataset, index)) for at, index in indices.items()]
    else:
        found = in_a_fork(lambda: _fingerprints(dataset, indices))
    return {
        "identity": identity,
        "next": {str(at): each for at, each in found if at >= 0},
        "last": {str(at): each for at, each in found if at < 0},
    }


def _fingerprints(dataset: Any, indices: dict[int, int]) -> list[tuple[int, samples.Fingerprint]]:
    found = samples.repeatable_fingerprints(dataset, list(indices.values()))
    return list(zip(indices, found, strict=True))


def _of_shuffled(source: Source, moved: int) -> dict[str, samples.Fingerprint]:
    indices = dict(zip(_NEXT, order.of_all_ranks(source, moved), strict=False))
    found = {str(at): each for at, each in _fingerprints(source.dataset, indices)}
    for name, (index, epoch) in order.across_passes(source, moved).items():
        (found[name],) = samples.repeatable_fingerprints(source.dataset, [index], epoch)
    return found


def _planned(options: Any) -> int:
    steps, batch = (option(options, name) or 0 for name in ("train_iters", "global_batch_size"))
    return int(option(options, "train_samples") or steps * batch)


def _tensor_parallel_rank() -> int:
    state = sys.modules.get("megatron.core.parallel_state")
    is_known = state and state.model_parallel_is_initialized()
    return int(state.get_tensor_model_parallel_rank()) if state and is_known else 0


def _outcomes(before: dict[str, Any], now: dict[str, Any]) -> list[bool]:
    """For each part of a sample that both jobs have, whether it is equal."""
    pairs = [(before[at], now[at]) for at in before.keys() & now.keys()]
    return [old[key] == new[key] for old, new in pairs for key in old.keys() & new.keys()]


def _causes(saved: Run, live: Run) -> str:
    def chooses_data(name: str) -> object:
        return harmless.OF_DATA.match(name) or harmless.OF_DATA_ORDER.match(name)

    before, now = saved["data"]["identity"], live["data"]["identity"]
    causes = changes(saved, live, chooses_data) + [
        f"the {name} is {value}, was {before[name]}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]
    return some_of(causes, in_order=True) or "no option shows why, so the dataset may have changed"
