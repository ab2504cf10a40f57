"""Saves and loads the job in the way, and in the order, that Megatron's training loops do."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.core.optimizer import DistributedOptimizer

from .job import Job
from .scenarios import DEFAULT, FULLY, GATHERED, LEGACY, Scenario

_OWN_QUEUE = "megatron.core.dist_checkpointing.strategies.async_utils"
_NVRX_QUEUE = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"


def asynchronous_saving() -> tuple[Any, dict[str, str]]:
    """The queue's class, and the options for `save`. From 0.20.1 only nvidia-resiliency-ext's."""
    if not importlib.util.find_spec(_OWN_QUEUE):
        return importlib.import_module(_NVRX_QUEUE).AsyncCallsQueue, {}
    has_choice = "async_strategy" in inspect.signature(dist_checkpointing.save).parameters
    options = {"async_strategy": "mcore"} if has_choice else {}
    return importlib.import_module(_OWN_QUEUE).AsyncCallsQueue, options


def save(job: Job, folder: Path, random: bool = True, **options: Any) -> None:
    """The options are those of `dist_checkpointing.save`."""
    folder.mkdir(exist_ok=True)
    dist.barrier()
    scenario = job.scenario
    if scenario.format == LEGACY:
        weights = {key: chunk.state_dict() for key, chunk in _chunks(job).items()}
        state = _state(job, weights, job.optimizer.state_dict(), _random_state())
        if scenario.distributed:
            job.optimizer.save_parameter_state(_parameter_state_file(folder))
        torch.save(state, folder / f"rank{dist.get_rank()}.pt")
        return
    content = _content_metadata(scenario)
    metadata = content if scenario.shared_metadata else dict(content)
    options |= {
        "content_metadata": content,
        "validate_access_integrity": not scenario.shared_metadata,
    }
    if scenario.cached_plan:
        options["sharded_strategy"] = TorchDistSaveShardedStrategy(
            "torch_dist", 1, cached_metadata=True
        )
        (folder / "earlier").mkdir(exist_ok=True)
        dist_checkpointing.save(
            _sharded_state(job, metadata, False, False), str(folder / "earlier"), **options
        )
    state = _sharded_state(job, metadata, False, not scenario.weights_only)
    if not random:
        del state["random"]
    if not scenario.asynchronous:
        dist_checkpointing.save(state, str(folder), **options)
        return
    queue_class, choice = asynchronous_saving()
    queue = queue_class(persistent=False)
    queue.schedule_async_request(
        dist_checkpointing.save(state, str(folder), async_sharded_save=True, **options, **choice)
    )
    queue.maybe_finalize_async_calls(blocking=True)


def load(
    job: Job, folder: Path, random: bool = True, read: Callable[..., Any] | None = None
) -> None:
    """Random streams belong to ranks, so another layout leaves them out.

    `read` takes the place of `dist_checkpointing.load`.
    """
    scenario = job.scenario
    if scenario.format == LEGACY:
        state = torch.load(folder / f"rank{dist.get_rank()}.pt", "cpu", weights_only=True)
    else:
        common = dist_checkpointing.load_common_state_dict(str(folder))
        metadata = common.get("content_metadata", {})
        template = _sharded_state(job, metadata, scenario.is_loading, not scenario.weights_only)
        if not random:
            del template["random"]
        state = (read or dist_checkpointing.load)(template, str(folder))
    for key, chunk in _chunks(job).items():
        chunk.load_state_dict(state[key])
    if scenario.weights_only:
        job.optimizer.reload_model_params()
    else:
        job.optimizer.load_state_dict(state["optimizer"])
        if scenario.format == LEGACY and scenario.distributed:
            job.optimizer.load_parameter_state(_parameter_state_file(folder))
    job.scheduler.load_state_dict(state["scheduler"])
    if not random:
        return
    torch.set_rng_state(state["random"]["host"])
    torch.cuda.set_rng_state(state["random"]["device"])
    tensor_parallel.get_cuda_rng_tracker().set_states(state["random"]["tracker"])


def _content_metadata(scenario: Scenario) -> dict[str, Any]:
    """Up to 0.14.0 there are no `reshardable` formats, so the nearest older one stands in."""
    name = scenario.format
    is_offered = hasattr(DistributedOptimizer, f"sharded_param_state_{name}")
    if name in ("dp_reshardable", FULLY) and not is_offered:
        # Only the gathered format keeps each stage's own state of a tied weight.
        copies_differ = scenario.tied and scenario.offload is not None
        name = GATHERED if copies_differ else "fully_sharded_model_space"
    return {} if name == DEFAULT else {"distrib_optim_sharding_type": name}


def _sharded_state(
    job: Job, metadata: dict[str, Any], is_loading: bool, with_optimizer: bool
) -> dict[str, Any]:
    # From 0.16 the model adds this itself, if the caller has not.
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    weights = {
        key: each.sharded_state_dict(metadata=metadata) for key, each in _chunks(job).items()
    }
    optimizer = None
    if with_optimizer:
        optimizer = job.optimizer.sharded_state_dict(
            weights, is_loading=is_loading, metadata=metadata
        )
    random = ShardedObject("random", _random_state(), (dist.get_world_size(),), (dist.get_rank(),))
    return _state(job, weights, optimizer, random)


def _chunks(job: Job) -> dict[str, Any]:
    if not job.scenario.virtual:
        return {"model": job.gpt}
    return {f"model{number}": chunk for number, chunk in enumerate(job.chunks)}


def _state(job: Job, weights: dict[str, Any], optimizer: Any, random: Any) -> dict[str, Any]:
    scheduler = job.scheduler.state_dict()
    return {**weights, "optimizer": optimizer, "scheduler": scheduler, "random": random}


def _random_state() -> dict[str, Any]:
    return {
        "host": torch.get_rng_state(),
        "device": torch.cuda.get_rng_state(),
        "tracker": tensor_parallel.get_cuda_rng_tracker().get_states(),
    }


def _parameter_state_file(folder: Path) -> str:
    # Expert parallelism makes each data-parallel rank the first of some group.
    owner = parallel_state.get_model_parallel_group().rank()
    return str(folder / f"parameters{owner}-{parallel_state.get_expert_model_parallel_rank()}.pt")
