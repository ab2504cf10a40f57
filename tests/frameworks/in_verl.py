"""verl's Megatron engine: its save, load and offload, its checkpoint manager and its scheduler."""

from pathlib import Path
from types import SimpleNamespace

import small_gpt
import stand_ins
import torch
from safetensors.torch import load_file, save_file

stand_ins.show_device_to("verl")
stand_ins.replace("ray", "tensordict", "transformers", "omegaconf", "codetiming", "pandas", "peft")
stand_ins.replace("accelerate", "datasets", "PIL", "orjson")

from verl.trainer.config import CheckpointConfig
from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager
from verl.utils.megatron.optimizer import get_megatron_optimizer_param_scheduler
from verl.workers.config import McoreEngineConfig, McoreOptimizerConfig
from verl.workers.engine.megatron.transformer_impl import MegatronEngine

ACTOR = "global_step_3/actor"


class HuggingFaceFiles:
    """In place of mbridge, whose models need a GPU: the weights go around Megatron's `save`."""

    def save_weights(self, models, weights_path):
        weights = {name: param.detach().clone() for name, param in models[0].named_parameters()}
        save_file(weights, self._file(weights_path))

    def load_weights(self, models, weights_path):
        weights = load_file(self._file(weights_path))
        for name, param in models[0].named_parameters():
            param.data.copy_(weights[name])

    def _file(self, folder):
        return Path(folder, f"model-{torch.distributed.get_rank()}.safetensors")


def queue_without_overlap():
    """Megatron mixes up the results of saves that overlap, and verl starts up to three at once."""
    from megatron.core.dist_checkpointing.strategies.base import async_calls

    schedule = async_calls.schedule_async_request

    def wait_and_schedule(request):
        async_calls.maybe_finalize_async_calls(blocking=True)
        return schedule(request)

    async_calls.schedule_async_request = wait_and_schedule
    return async_calls


def with_new_model_entries(manager):
    """`fully_reshardable` cannot find its parameters in entries that a load has used already."""
    build = manager._build_optimizer_state_dict
    manager._build_optimizer_state_dict = lambda _, metadata, **options: build(
        manager._build_model_sharded_state_dict(metadata), metadata, **options
    )


class Trainer:
    def __init__(
        self,
        seed,
        load,
        dist_ckpt=False,
        param_offload=False,
        scores_first=False,
        async_save=False,
        schedule=(),
        fully=False,
        load_contents=("model", "optimizer", "extra"),
        **options,
    ):
        self.job = job = small_gpt.new_job(seed, **options)
        self.optimizer = job.optimizer
        self.scores_first, self.param_offload = scores_first, param_offload
        self.queue = queue_without_overlap() if async_save else None
        schedule = {"lr_decay_style": "constant", **dict(schedule)}  # As in verl's YAML files.
        rates = McoreOptimizerConfig(lr=1e-2, total_training_steps=20, **schedule)
        job.scheduler = get_megatron_optimizer_param_scheduler(job.optimizer, rates)

        self.engine = engine = object.__new__(MegatronEngine)  # `initialize` needs a GPU.
        engine.module, engine.optimizer, engine.mode = [job.model], job.optimizer, None
        engine._is_offload_param = engine._is_offload_optimizer = param_offload
        megatron = McoreEngineConfig(dist_ckpt_optim_fully_reshardable=fully)
        engine.checkpoint_mananager = MegatronCheckpointManager(
            config=SimpleNamespace(model=SimpleNamespace(path=""), megatron=megatron),
            checkpoint_config=CheckpointConfig(
                async_save=async_save, load_contents=list(load_contents)
            ),
            model_config=None,
            transformer_config=job.gpt.config,
            role="actor",
            model=engine.module,
            arch="GPT",
            hf_config=SimpleNamespace(save_pretrained=lambda folder: None),
            param_dtype=torch.bfloat16,
            share_embeddings_and_output_weights=False,
            processing_class=None,
            optimizer=job.optimizer,
            optimizer_scheduler=job.scheduler,
            use_distributed_optimizer=True,
            use_checkpoint_opt_param_scheduler=rates.use_checkpoint_opt_param_scheduler,
            use_dist_checkpointing=dist_ckpt,
            bridge=HuggingFaceFiles(),
        )
        if fully:
            with_new_model_entries(engine.checkpoint_mananager)
        self._move("cpu")
        if load:
            engine.load_checkpoint(str(load / ACTOR), del_local_after_load=False)

    def _move(self, device, **parts):
        if self.param_offload:
            self.engine.to(device, **parts)

    def train(self, step):
        if self.scores_first:
            self._move("cuda", optimizer=False, grad=False)
            small_gpt.score(self.job.model, step)
            self._move("cpu")
        self._move("cuda")
        state = small_gpt.train(self.job, step)
        self._move("cpu")
        return state

    def save(self, folder):
        self.engine.save_checkpoint(str(folder / ACTOR), global_step=3)

    def finish(self):
        if self.queue:
            self.queue.maybe_finalize_async_calls(blocking=True)
