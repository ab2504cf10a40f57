"""Asks copies of the job's own shuffling sampler which samples come next.

A loop reads its loader again and again. Each reading is a pass, which is not always one epoch.
`moved` is the number of samples that the job has read since it began.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .isolation import Unreadable
from .samples import SEEDED


class Source(NamedTuple):
    dataset: Any
    sampler: Any  # A copy from before the first batch, since a loader fetches ahead.
    workers_epoch: int | None = None  # If workers have a seed of their own: that of the first.
    has_persistent_workers: bool = False


class Sample(NamedTuple):
    position: int  # In the dataset.
    epoch: int = 0  # Which gives a seeded dataset its seed.


def source_of(loader: Any) -> Source:
    dataset, sampler = loader.dataset, copy.copy(loader.batch_sampler)
    seed = getattr(dataset, "curr_seed", None) if type(dataset).__name__ == SEEDED else None
    if isinstance(seed, int) and loader.num_workers:  # Else it is in shared memory.
        return Source(dataset, sampler, seed - dataset.base_seed, loader.persistent_workers)
    return Source(dataset, sampler)


def samples_per_step(sampler: Any) -> int:
    """Of a sampler that yields whole global batches, or else 0."""
    if hasattr(sampler, "num_micro_batches"):
        return int(sampler.num_micro_batches * sampler.micro_batch_times_data_parallel_size)
    return int(getattr(sampler, "_global_batch_size", 0))


def of_all_ranks(source: Source, moved: int) -> Iterable[int]:
    """The rest of the epoch by the count alone, as if one rank were to read every sample."""
    sampler = _copy_of(source, moved)
    vars(sampler).pop("ckpt_fix_resumed", None)  # It is about one rank's batches.
    size = samples_per_step(sampler)
    if _does_not_count(sampler) and sampler.consumed_samples + size > sampler.total_samples:
        return ()
    if not getattr(sampler, "data_sharding", False):  # Else the ranks' number does set the order.
        sampler.data_parallel_size = 1
        if size:
            sampler._global_batch_size_on_this_data_parallel_rank = size
    return itertools.chain.from_iterable(sampler)


def across_passes(source: Source, moved: int) -> dict[str, Sample]:
    """Samples of this rank that depend on earlier passes, so that the count may not give them."""
    sampler = source.sampler
    if _does_not_count(sampler):
        return _of_repeated_passes(source, moved // samples_per_step(sampler))
    if samples_per_step(sampler):
        return {}
    length = sampler.total_samples - sampler.last_batch_size
    is_uneven = sampler.last_batch_size and not sampler.data_sharding
    is_at_end = (sampler.consumed_samples + moved) % length == 0
    if (is_uneven and is_at_end) or type(source.dataset).__name__ == SEEDED:
        size = sampler.micro_batch_times_data_parallel_size
        # Two epochs back. By an even number of batches, since a pass may have just two.
        back = min(moved, 2 * length + moved % (2 * size))
        return {"own": next(itertools.islice(_cycle(source, moved - back), back // size, None))}
    return {}


def _cycle(source: Source, moved: int) -> Iterator[Sample]:
    """The first sample of each batch of the cyclic sampler."""
    sampler, epoch = _copy_of(source, moved), source.workers_epoch
    for _ in range(4):
        for batch in sampler:
            yield Sample(batch[0], sampler.epoch if epoch is None else epoch)
        if epoch is not None and not source.has_persistent_workers:
            epoch = sampler.epoch  # The next workers start before it is set again.


def _of_repeated_passes(source: Source, steps: int) -> dict[str, Sample]:
    """Every pass after the job's first is alike."""
    sampler = _copy_of(source, 0)
    first, later = ([batch[0] for batch in sampler] for _ in range(2))
    if not later:
        raise Unreadable("its loader yields no batch")
    own = first[steps] if steps < len(first) else later[(steps - len(first)) % len(later)]
    return {"own": Sample(own), "next epoch": Sample(later[0])}


def _does_not_count(sampler: Any) -> bool:
    """Bridge's batch sampler before 0.6.2."""
    return bool(samples_per_step(sampler)) and not hasattr(sampler, "shuffle")


def _copy_of(source: Source, moved: int) -> Any:
    sampler = copy.copy(source.sampler)
    sampler.consumed_samples += moved
    sampler.dataset = None  # It would set the epoch of a dataset, in shared memory.
    return sampler
