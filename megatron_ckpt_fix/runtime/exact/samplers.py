"""Where an uninterrupted run's sampler would stand, told from the count of consumed samples.

A loop reads its loader again and again. Each reading is a pass, which is not always one epoch.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .. import kinds, log
from ..errors import CheckpointFixError, typed_like

_IN_ORDER = "MegatronPretrainingSampler"
_CYCLIC, _BATCH = "MegatronPretrainingRandomSampler", "MegatronPretrainingBatchSampler"
_RAMPS = "RampupBatchsizeNumMicroBatchesCalculator", "StepBatchsizeNumMicroBatchesCalculator"


class _Pass(NamedTuple):
    """The one that holds the cyclic sampler's next batch."""

    epoch: int
    epoch_before: int
    begins: bool


def owes_a_batch(sampler: Any) -> bool:
    """Whether this rank's next batch belongs to the epoch that the count says is over."""
    return bool(_pass_of(sampler).epoch < sampler.consumed_samples // _epoch_length(sampler))


def seed_as_in_the_pass_before(sampler: Any) -> None:
    """New workers copy the dataset before the sampler tells it the epoch."""
    if _is_a(sampler.dataset, "RandomSeedDataset") and _epoch_length(sampler):
        sampler.dataset.set_epoch(_pass_of(sampler).epoch_before)


def position_in_epoch(sampler: Any) -> int:
    """Of the batch sampler. The loop counts a last, short batch as a whole one."""
    size = sampler._global_batch_size
    batches = (sampler.total_samples + (0 if sampler.drop_last else size - 1)) // size
    return int(sampler.consumed_samples % (max(batches, 1) * size))


def with_last_batch_filled(sampler: Any, order: list[int]) -> list[int]:
    """If the batch sampler could not yield its epoch's last batch, it would never leave it."""
    size = sampler._global_batch_size
    last = sampler._active_total_samples() - size + sampler.consumed_samples % size
    if len(order) - last >= (size if sampler.drop_last else 1):
        return order
    return order + [order[at % len(order)] for at in range(len(order), last + size)]


def warn_of_other_shards(sampler: Any) -> None:
    log.log_warning(
        f"the cyclic loader resumes after {sampler.consumed_samples} samples, which is no multiple "
        f"of {sampler.micro_batch_times_data_parallel_size}, so the micro batch size or the "
        "data-parallel size has changed during this run. With data sharding, the epoch of such a "
        "change may repeat some samples and skip others. To avoid that, keep both sizes",
        kinds.DATA,
    )


def without_extra_draw(loader: Any) -> Any:
    """A loader draws a seed when a pass begins, or with persistent workers only at the first."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if not (_is_a(sampler, _CYCLIC, _BATCH) and sampler.consumed_samples):
        return loader
    if _is_a(sampler, _BATCH):
        begins = position_in_epoch(sampler) < sampler._global_batch_size
    else:
        # A validation set that nothing reads may be smaller than one batch.
        begins = not _epoch_length(sampler) or _pass_of(sampler).begins
    return loader if begins and not loader.persistent_workers else _InMidPass(loader)


def count_whole_steps(loader: Any, steps: int) -> None:
    """These samplers yield a full global batch in each step, even while the loop counts less."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    calculators = sys.modules.get("megatron.core.num_microbatches_calculator")
    calculator = getattr(calculators, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    if not _is_a(calculator, *_RAMPS):
        return
    if _is_a(sampler, _BATCH):
        sampler.consumed_samples = steps * sampler._global_batch_size
    elif _is_a(sampler, "HybridCPMegatronPretrainingSampler"):
        size = sampler.num_micro_batches * sampler.micro_batch_times_data_parallel_size
        sampler.consumed_samples = steps * size


def refuse_if_spent(
    loader: Any, steps: int | None, done: int, config_of_bridge: Any = None
) -> None:
    """A job that trains no further needs no sample."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    sections = (getattr(config_of_bridge, name, None) for name in ("train", "validation"))
    if done >= (steps or 0) or any(getattr(each, "skip_train", False) for each in sections):
        return
    if _is_spent(sampler):
        problem = (
            f"no samples left to consume: all {sampler.total_samples} have been read by step "
            f"{done} of {steps}. Give the job more data, or use the cyclic loader"
        )
        raise typed_like(CheckpointFixError(problem), AssertionError)


def refuse_spent_validation(loaders: Any) -> None:
    """Even a job that trains no further ends with a validation."""
    for loader in loaders if isinstance(loaders, list) else [loaders]:
        sampler: Any = getattr(loader, "batch_sampler", None)
        if _is_spent(sampler):
            problem = (
                f"no samples left to consume: all {sampler.total_samples} of the validation set "
                "have been read. Give the job more of them, or use the cyclic loader"
            )
            raise typed_like(CheckpointFixError(problem), AssertionError)


class _InMidPass:
    """Stands for a loader whose seed the restored generator has drawn already."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader, self._is_first = loader, True

    def __iter__(self) -> Iterator[Any]:
        is_first, self._is_first = self._is_first, False
        with torch.random.fork_rng(devices=[], enabled=is_first):
            return iter(self._loader)


def _is_spent(sampler: Any) -> bool:
    return _is_a(sampler, _IN_ORDER) and sampler.consumed_samples == sampler.total_samples


def _pass_of(sampler: Any) -> _Pass:
    size = sampler.micro_batch_times_data_parallel_size
    done, per_epoch = sampler.consumed_samples // size, _epoch_length(sampler) // size
    if done == 0 or not _has_extra_batch(sampler):
        epoch, at = divmod(done, per_epoch)
        return _Pass(epoch, max(epoch - 1, 0), at == 0)
    if per_epoch == 1:  # The extra batch uses up the whole of the next epoch.
        epoch = done - done % 2
        return _Pass(epoch, max(epoch - 2, 0), done == epoch)
    epoch, at = divmod(done - 1, per_epoch)  # It takes the place of the next epoch's first.
    return _Pass(epoch, max(epoch - 1, 0), at == 0 and epoch > 0)


def _has_extra_batch(sampler: Any) -> bool:
    """Without sharding, the samples that no epoch counts are dealt out too, and may fill one."""
    micro, size = sampler.micro_batch_size, sampler.micro_batch_times_data_parallel_size
    if sampler.data_sharding or sampler.consumed_samples % size:
        return False
    uncounted = sampler.last_batch_size // micro * micro
    share = range(sampler.data_parallel_rank, uncounted, sampler.data_parallel_size)
    return bool(len(share) >= micro)


def _epoch_length(sampler: Any) -> int:
    return int(sampler.total_samples - sampler.last_batch_size)


def _is_a(value: object, *names: str) -> bool:
    """By name, since Megatron-LM and Bridge each have their own classes."""
    return any(kind.__name__ in names for kind in type(value).__mro__)
