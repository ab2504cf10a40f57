"""A hand-written Megatron-Core training loop with a complete save and load.

    torchrun --standalone --nproc-per-node 1 examples/megatron_resume.py --save /tmp/checkpoint
    torchrun --standalone --nproc-per-node 1 examples/megatron_resume.py --load /tmp/checkpoint

The first command trains for 8 steps and saves after step 4. The second resumes from there, and
prints the same losses for steps 5 to 8. It is written for megatron-core 0.15.3 and later.
"""

import argparse
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import megatron_ckpt_fix  # noqa: F401  (Turns the fixes on. The rest is plain Megatron.)

STEPS, SAVE_AFTER = 8, 4
VOCABULARY, SEQUENCE, BATCH = 128, 32, 2
SEED = 1234


class Job(NamedTuple):
    gpt: GPTModel  # The bare model, whose names the checkpoint uses.
    model: DistributedDataParallel  # The same model, wrapped for training.
    optimizer: MegatronOptimizer
    scheduler: OptimizerParamScheduler


def save(job: Job, iteration: int, folder: Path) -> None:
    """Every rank calls this, between two steps."""
    folder.mkdir(parents=True, exist_ok=True)
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    state = sharded_state(job, metadata, is_loading=False)
    state.update(iteration=iteration, scheduler=job.scheduler.state_dict())
    dist_checkpointing.save(state, str(folder), content_metadata=metadata)


def load(job: Job, folder: Path) -> int:
    """Every rank calls this, once the whole job is built. Returns the saved iteration."""
    metadata = dist_checkpointing.load_content_metadata(str(folder))
    template = sharded_state(job, metadata, is_loading=True)
    state = dist_checkpointing.load(template, str(folder))
    job.gpt.load_state_dict(state["model"])
    job.optimizer.load_state_dict(state["optimizer"])
    job.scheduler.load_state_dict(state["scheduler"])
    set_rng_state(state["rng"])
    return int(state["iteration"])


def sharded_state(job: Job, metadata: dict[str, Any], is_loading: bool) -> dict[str, Any]:
    """This rank's part of the checkpoint. At a load, it tells Megatron what to read."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {**metadata, "dp_cp_group": group}  # A copy: the group is not for saving.
    state = {"model": job.gpt.sharded_state_dict(metadata=metadata)}
    state["optimizer"] = job.optimizer.sharded_state_dict(
        state, is_loading=is_loading, metadata=metadata
    )
    # One shard for each rank, so that each gets its own generators back.
    state["rng"] = ShardedObject(
        "rng", get_rng_state(), (dist.get_world_size(),), (dist.get_rank(),)
    )
    return state


def get_rng_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        "tracker": tensor_parallel.get_cuda_rng_tracker().get_states(),
    }


def set_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state(state["cuda"])
    tensor_parallel.get_cuda_rng_tracker().set_states(state["tracker"])


def build_job() -> Job:
    """A small bf16 GPT with dropout, the distributed optimizer, and a cosine schedule."""
    torch.manual_seed(SEED)
    tensor_parallel.model_parallel_cuda_manual_seed(SEED)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        bf16=True,
        params_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, SEQUENCE).cuda()
    gpt.model_type = ModelType.encoder_or_decoder
    model = DistributedDataParallel(
        config,
        DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
        Float16Module(config, gpt),
    )
    optimizer_config = OptimizerConfig(
        lr=1e-2, min_lr=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(optimizer_config, [model])
    scheduler = OptimizerParamScheduler(
        optimizer,
        init_lr=1e-3,
        max_lr=1e-2,
        min_lr=0.0,
        lr_warmup_steps=2,
        lr_decay_steps=2 * STEPS,
        lr_decay_style="cosine",
        start_wd=0.1,
        end_wd=0.1,
        wd_incr_steps=STEPS,
        wd_incr_style="constant",
    )
    return Job(gpt, model, optimizer, scheduler)


def train_step(job: Job, step: int) -> float:
    job.model.zero_grad_buffer()
    job.optimizer.zero_grad()
    (output,) = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter([batch_for(step)]),
        model=[job.model],
        num_microbatches=1,
        seq_length=SEQUENCE,
        micro_batch_size=BATCH,
    )
    job.optimizer.step()
    job.scheduler.step(1)
    return float(output["loss"])


def batch_for(step: int) -> torch.Tensor:
    """Random tokens that depend on the step and the rank, so the iteration is the data position."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    return torch.randint(VOCABULARY, (BATCH, SEQUENCE + 1), generator=generator).cuda()


def forward(
    batches: Iterator[torch.Tensor], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    tokens = next(batches)
    positions = torch.arange(SEQUENCE).expand(BATCH, -1).cuda()
    causal_mask = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1).cuda()
    labels = tokens[:, 1:].contiguous()
    return model(tokens[:, :-1], positions, causal_mask, labels=labels), mean_loss


def mean_loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss = token_losses.float().mean()
    return loss, {"loss": loss.detach().clone()}


def use_deterministic_kernels() -> None:
    """Without this the restored state is still exact, but two runs on a GPU may differ anyway."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.compiler.set_stance("force_eager")  # Autotuning may choose other kernels in each run.


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT, and save or resume it.")
    parser.add_argument("--save", type=Path, help=f"the folder to save in after step {SAVE_AFTER}")
    parser.add_argument("--load", type=Path, help="the checkpoint to resume from")
    options = parser.parse_args()

    use_deterministic_kernels()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()

    job = build_job()
    iteration = load(job, options.load) if options.load else 0
    for step in range(iteration + 1, STEPS + 1):
        loss = train_step(job, step)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss!r}", flush=True)
        if options.save and step == SAVE_AFTER:
            save(job, step, options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
