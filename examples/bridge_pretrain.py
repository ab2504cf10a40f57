"""Megatron-Bridge's `pretrain` on a tiny GPT. The one line that is ours is an import."""

import argparse
import ast
import re
from typing import Any

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

import megatron_ckpt_fix  # noqa: F401

PLAIN_LAYERS = {  # So that neither Transformer Engine nor Apex is needed.
    "transformer_impl": "local",
    "transformer_layer_spec": local_layer_spec,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "persist_layer_norm": False,
    "apply_rope_fusion": False,
    "cross_entropy_loss_fusion": False,
}
LOADING = {
    "random_seed": 1234,
    "split": "1,0,0",
    "dataloader_type": "single",
    "reset_position_ids": False,
    "reset_attention_mask": False,
    "eod_mask_loss": False,
    "num_workers": 0,
    "persistent_workers": False,
}


def configure(options: argparse.Namespace) -> Any:
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    offload = options.offload is not None
    return config.ConfigContainer(
        model=GPTModelProvider(
            num_layers=2,
            hidden_size=32,
            num_attention_heads=4,
            seq_length=16,
            **precision,
            **PLAIN_LAYERS,
        ),
        train=config.TrainingConfig(
            micro_batch_size=2, global_batch_size=4, train_iters=6, eval_iters=0, eval_interval=100
        ),
        optimizer=config.OptimizerConfig(
            lr=1e-2,
            min_lr=0.0,
            **precision,
            use_distributed_optimizer=True,
            use_precision_aware_optimizer=offload,
            optimizer_cpu_offload=offload,
            optimizer_offload_fraction=options.offload or 0.0,
        ),
        ddp=config.DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        ),
        scheduler=config.SchedulerConfig(
            lr_decay_style="cosine", lr_warmup_iters=2, start_weight_decay=0.1, end_weight_decay=0.1
        ),
        dataset=config.MockGPTDatasetConfig(seq_length=16, **LOADING),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=127),
        logger=config.LoggerConfig(log_interval=1),
        checkpoint=config.CheckpointConfig(
            save=options.save,
            save_interval=3,
            load=options.load,
            ckpt_step=options.ckpt_step,
            finetune=options.finetune,
        ),
    )


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--save", metavar="DIR", help="save there after steps 3 and 6")
    parser.add_argument("--load", metavar="DIR", help="resume from there")
    parser.add_argument("--ckpt-step", type=int, help="resume from this step, not the last")
    parser.add_argument("--finetune", action="store_true", help="load only the weights")
    parser.add_argument("--offload", type=float, help="the fraction to update on the host")
    return parser


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("changes", nargs="*", metavar="SECTION.FIELD=VALUE", help="as in Python")
    options = parser.parse_intermixed_args()
    container = configure(options)
    for change in options.changes:
        section, field, value = re.split("[.=]", change, maxsplit=2)
        setattr(getattr(container, section), field, ast.literal_eval(value))
    pretrain(container, forward_step)
