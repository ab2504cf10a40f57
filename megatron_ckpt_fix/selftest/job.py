"""A small GPT, trained by Megatron's own optimizer, scheduler and forward-backward schedule."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func

from .model import SEQUENCE, build_model, divides_sequences, precision_options
from .scenarios import STEPS, Scenario

_BATCH = 2
_RATE, _NEW_RATE, _DECOUPLED_RATE = 1e-2, 2e-2, 3e-3


class Job:
    def __init__(self, scenario: Scenario, seed: int, resuming: bool = False) -> None:
        self.scenario = scenario
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=scenario.tp,
            pipeline_model_parallel_size=scenario.pp,
            virtual_pipeline_model_parallel_size=scenario.virtual,
            context_parallel_size=scenario.cp,
            expert_model_parallel_size=scenario.ep,
            expert_tensor_parallel_size=scenario.expert_tp,
            num_distributed_optimizer_instances=scenario.instances,
        )
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        built = [build_model(scenario, chunk) for chunk in range(scenario.virtual or 1)]
        self.chunks, self.models = [gpt for gpt, _ in built], [model for _, model in built]
        self.gpt, self.model = built[0]
        configured = scenario.configured if resuming else ""
        rate = _NEW_RATE if configured == "new lr" else _RATE
        self.optimizer = _build_optimizer(scenario, _optimizer_config(scenario, rate), self.models)
        self.gpt.config.grad_scale_func = self.optimizer.scale_loss
        if scenario.virtual:
            self.gpt.config.no_sync_func = [model.no_sync for model in self.models]
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            init_lr=_RATE / 10,
            max_lr=rate,
            min_lr=0.0,
            lr_warmup_steps=2,
            lr_decay_steps=2 * STEPS,
            lr_decay_style="cosine",
            start_wd=0.05,
            end_wd=0.2 if configured == "other decay" else 0.1,
            wd_incr_steps=STEPS,
            wd_incr_style="linear",
            use_checkpoint_opt_param_scheduler=configured != "new lr",
            override_opt_param_scheduler=configured == "new lr",
        )

    def adopt_new_rate(self) -> None:
        """What a resume with a new learning rate should amount to, done without stopping."""
        self.scheduler.max_lr = _NEW_RATE
        for group in self.optimizer.param_groups:
            group["max_lr"] = _NEW_RATE
        self.scheduler.step(0)

    def train_step(self, step: int) -> list[torch.Tensor]:
        losses = self.update(step)
        self.scheduler.step(1)
        return losses

    def update(self, step: int) -> list[torch.Tensor]:
        """One update on the batch that belongs to this step and data-parallel rank."""
        scenario = self.scenario
        for model in self.models:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
        length = SEQUENCE - 1 if divides_sequences(scenario) else SEQUENCE
        count = scenario.pp if scenario.virtual else 1  # The least that can be interleaved.
        batch = _batch(step, scenario.shape.vocabulary, length)
        batches = [iter([batch] * count) for _ in self.models]
        outputs = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=batches if scenario.virtual else batches[0],
            model=self.models,
            num_microbatches=count,
            seq_length=length * scenario.cp,
            micro_batch_size=_BATCH,
        )
        self.optimizer.step()
        return [output["loss"] for output in outputs]


def _build_optimizer(scenario: Scenario, config: Any, models: list[Any]) -> Any:
    if not scenario.muon:
        return get_megatron_optimizer(config, models)
    from megatron.core.optimizer.muon import get_megatron_muon_optimizer

    layerwise = scenario.muon == "layerwise"
    config.optimizer = "dist_muon" if layerwise else "muon"
    return get_megatron_muon_optimizer(config, models, layer_wise_distributed_optimizer=layerwise)


def _optimizer_config(scenario: Scenario, rate: float) -> Any:
    return OptimizerConfig(
        optimizer="sgd" if scenario.sgd else "adam",
        lr=rate,
        min_lr=0.0,
        decoupled_lr=_DECOUPLED_RATE if scenario.decoupled_lr else None,
        initial_loss_scale=2.0**14,
        loss_scale_window=1,  # So that within the run the scale grows, and then overflows.
        use_distributed_optimizer=scenario.distributed,
        use_precision_aware_optimizer=scenario.precision_aware,
        fp8_recipe="delayed",  # Megatron-LM's default. Without it 0.13.1 keeps no master weights.
        store_param_remainders=scenario.remainders,
        optimizer_cpu_offload=scenario.offload is not None,
        optimizer_offload_fraction=scenario.offload or 0.0,
        **precision_options(scenario),
    )


def _batch(step: int, vocabulary: int, length: int = SEQUENCE) -> torch.Tensor:
    seed = 1000 * step + parallel_state.get_data_parallel_rank(with_context_parallel=True)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (_BATCH, length + 1), generator=generator).cuda()


def _forward(batches: Iterator[torch.Tensor], model: Any) -> tuple[Any, Callable[..., Any]]:
    text = next(batches)
    length = text.shape[1] - 1
    positions = torch.arange(length).expand(_BATCH, -1).cuda()
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1).cuda()
    return model(text[:, :-1], positions, future, labels=text[:, 1:].contiguous()), _loss


def _loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss = token_losses.float().mean()
    return loss, {"loss": loss.detach().clone()}
