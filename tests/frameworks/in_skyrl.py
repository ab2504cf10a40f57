"""A loop of our own with SkyRL's habits, on megatron-core.

It replaces one method of the offloading optimizer, wraps one of the distributed optimizer, keeps
a queue for asynchronous saves in Megatron's module, and stores no state of Megatron's RNG tracker.
"""

import random

import numpy
import small_gpt
import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.strategies import base, fully_parallel
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from megatron.core.optimizer import Adam as FusedAdam
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

STEP = "global_step_3/policy"
CONFIGURED_SEED = 42
calls = []


def patch_megatron():
    load_parameter_state = DistributedOptimizer.load_parameter_state_from_dp_reshardable

    def copy_known_masters(hybrid):
        calls.append("replacement")
        for param, copy in hybrid.param_to_fp32_param.items():
            if hybrid.param_update_in_fp32 and param in hybrid.state:
                copy.data.copy_(hybrid.state[param]["master_param"])

    def load_but_keep_the_step(distributed, saved):
        calls.append("wrapper")
        inner = distributed.optimizer
        before = [state["step"].clone() for state in inner.state.values() if "step" in state]
        load_parameter_state(distributed, saved)
        for state in inner.state.values():
            if before and "step" in state:
                state["step"].copy_(before[0])
        if isinstance(inner, HybridDeviceOptimizer):
            inner._sync_hdo_state_to_sub_optimizers()

    HybridDeviceOptimizer._update_fp32_params_by_new_state = copy_known_masters
    DistributedOptimizer.load_parameter_state_from_dp_reshardable = load_but_keep_the_step
    base.async_calls = AsyncCallsQueue(persistent=True)
    torch.serialization.add_safe_globals([torch.optim.AdamW, FusedAdam])


def without_dropout(gpt):
    gpt.config.hidden_dropout = 0.0
    for module in gpt.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif hasattr(module, "hidden_dropout"):
            module.hidden_dropout = 0.0


class Trainer:
    def __init__(self, seed, load, dropout=False, async_save="", **options):
        patch_megatron()
        self.job = small_gpt.new_job(seed, None if dropout else without_dropout, **options)
        tensor_parallel.model_parallel_cuda_manual_seed(CONFIGURED_SEED)
        self.optimizer, self.async_save = self.job.optimizer, async_save
        self.group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        if load:
            self._load(str(load / STEP))

    def _state(self, is_loading):
        weights = self.job.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": self.job.scenario.format}
        moments = self.optimizer.sharded_state_dict(weights, is_loading, metadata=metadata)
        schedule = self.job.scheduler.state_dict()
        return {"model": weights, "optimizer": moments, "lr_scheduler": schedule}

    def _load(self, folder):
        reader = serialization.get_default_load_sharded_strategy(folder)
        reader = fully_parallel.FullyParallelLoadStrategyWrapper(reader, self.group)
        state = dist_checkpointing.load(self._state(is_loading=True), folder, reader)
        self.job.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.job.scheduler.load_state_dict(state["lr_scheduler"])
        random.setstate(state["rng"]["random"])
        numpy.random.set_state(state["rng"]["numpy"])
        torch.set_rng_state(state["rng"]["cpu"])
        torch.cuda.set_rng_state(state["rng"]["cuda"])
        assert ("wrapper" in calls) == (self.job.scenario.format == "dp_reshardable")
        assert ("replacement" in calls) == (self.job.scenario.offload is not None)

    def train(self, step):
        small_gpt.score(self.job.model, step)
        return small_gpt.train(self.job, step)

    def save(self, folder):
        (folder / STEP).mkdir(parents=True, exist_ok=True)
        streams = {
            "random": random.getstate(),
            "numpy": numpy.random.get_state(),
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(),
        }
        writer = serialization.get_default_save_sharded_strategy("torch_dist")
        request = dist_checkpointing.save(
            self._state(is_loading=False) | {"rng": streams},
            str(folder / STEP),
            fully_parallel.FullyParallelSaveStrategyWrapper(writer, self.group),
            async_sharded_save=bool(self.async_save),
            async_strategy="mcore",
        )
        if self.async_save == "staged":  # The trainer copies to the host, not the worker.
            rank, _, results = request.async_fn_args
            staged = rank, request.preload_fn(), results
            request = request._replace(async_fn_args=staged, preload_fn=None)
        if request:
            base.async_calls.schedule_async_request(request)
        (folder / STEP / "huggingface").mkdir(exist_ok=True)  # While the save is under way.
        (folder / STEP / "huggingface/config.json").write_text("{}")

    def finish(self):
        base.async_calls.maybe_finalize_async_calls(blocking=True)
        base.async_calls.close()
