"""A loop of our own with NeMo-RL's habits, on Megatron-Bridge's save and load.

Bridge's step stays 0, and the RNG state is saved but never loaded. A second model is loaded as the
reference, and its weights are swapped into the policy. Each step's folder is renamed once written.
"""

import copy
from argparse import Namespace

import on_cpu
import small_gpt
import torch
from digests import fingerprint

on_cpu.prepare("fused")

from bridge_pretrain import configure
from megatron.bridge.models.model_provider import get_model
from megatron.bridge.training import checkpointing
from megatron.bridge.training.config import CheckpointConfig
from megatron.bridge.training.initialize import initialize_megatron
from megatron.bridge.training.optim import setup_optimizer
from megatron.bridge.training.state import GlobalState
from megatron.core.distributed import finalize_model_grads
from megatron.core.process_groups_config import ProcessGroupCollection

from megatron_ckpt_fix.selftest.job import Job
from megatron_ckpt_fix.selftest.scenarios import Scenario

WEIGHTS = "policy/weights"


def new_state(config, **checkpoint):
    state, config = GlobalState(), copy.copy(config)
    config.checkpoint = CheckpointConfig(
        save_interval=100, fully_parallel_load=True, load_rng=False, **checkpoint
    )
    state.cfg = config
    return state


def new_model(config):
    groups = config.model._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    return get_model(config.model, config.ddp, pg_collection=groups)


def copy_of_weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def refresh_offloaded_masters(optimizer):
    """NeMo-RL has its own repair of a weights-only load, which runs after ours."""
    for part in optimizer.chained_optimizers:
        for param, on_host in part.optimizer.gpu_params_map_cpu_copy.items():
            on_host.data.copy_(param.data)
        part.optimizer.update_fp32_param_by_new_param()


class Trainer:
    def __init__(
        self, seed, load, base=None, reference=False, offload=None, async_save=False, updates=1
    ):
        options = Namespace(offload=offload, save=None, load=None, ckpt_step=None, finetune=False)
        config = configure(options)
        config.rng.seed, config.dataset = seed, None
        config.train.train_iters = 20
        config.model.vocab_size, config.model.seq_length = 128, 17
        config.model.hidden_dropout = config.model.attention_dropout = 0.0
        config.model.finalize_model_grads_func = finalize_model_grads
        resumed = load and str(load / "step_3" / WEIGHTS)
        self.state = new_state(
            config,
            load=resumed,
            save=resumed or base,
            pretrained_checkpoint=base,
            async_save=async_save,
            async_strategy="mcore",
        )
        config = self.state.cfg
        config.validate()
        self.state.initialize_async_checkpoint_worker()
        initialize_megatron(config)
        self.models, self.updates, self.written = new_model(config), updates, None
        self.optimizer, self.scheduler = setup_optimizer(
            config.optimizer, config.scheduler, self.models
        )
        if base:
            checkpointing.load_checkpoint(self.state, self.models, self.optimizer, self.scheduler)
        if offload and config.checkpoint.finetune:
            refresh_offloaded_masters(self.optimizer)
        self.reference = None
        if reference:
            frozen = new_model(config)
            state = new_state(config, pretrained_checkpoint=base)
            checkpointing.load_checkpoint(state, frozen, None, None)
            self.reference = copy_of_weights(frozen[0])
        for buffer in self.models[0].buffers:  # Without a GPU, `cpu()` would make no copy.
            buffer.param_data_cpu = torch.empty_like(buffer.param_data)
        self._offload()

    def _offload(self):
        for buffer in self.models[0].buffers:
            buffer.offload_to_cpu()

    def _reload(self):
        for buffer in self.models[0].buffers:
            buffer.reload_from_cpu()

    def _score_with(self, weights, step):
        with torch.no_grad():
            for name, param in self.models[0].named_parameters():
                param.copy_(weights[name])
        small_gpt.score(self.models[0], step)

    def train(self, step):
        self._reload()
        (model,) = self.models
        if self.reference:
            own = copy_of_weights(model)
            self._score_with(self.reference, step)
            self._score_with(own, step)
        job = Namespace(models=[model], optimizer=self.optimizer, scenario=Scenario("", "fused"))
        for update in range(self.updates):
            losses = Job.update(job, self.updates * step + update)
        self.scheduler.step(self.state.cfg.train.global_batch_size)
        state = fingerprint(model, self.optimizer, losses)
        self._offload()
        return state

    def _save(self, folder, optimizer, scheduler):
        self._reload()
        self.state.cfg.checkpoint.save = str(folder)
        checkpointing.save_checkpoint(self.state, self.models, optimizer, scheduler, 0)
        self._offload()

    def save(self, folder):
        self.written = folder / "tmp_step_3"
        self._save(self.written / WEIGHTS, self.optimizer, self.scheduler)

    def export(self, folder):
        self._save(folder, None, None)

    def finish(self):
        checkpointing.maybe_finalize_async_save(
            self.state, self.state.cfg.checkpoint, blocking=True, terminate=True
        )
        torch.distributed.barrier()
        if self.written and torch.distributed.get_rank() == 0:
            self.written.rename(self.written.with_name("step_3"))
