"""Megatron-LM's `pretrain` on a tiny GPT. The one line that is ours is an import.

Takes Megatron-LM's own options, such as `--save DIR`, or `--load DIR --ckpt-step 3`.
It trains on random tokens, unless it is given `--data-path` and `--split`.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import __version__ as release
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.training import argument_utils, arguments, global_vars, pretrain
from packaging.version import Version

import megatron_ckpt_fix  # noqa: F401

VOCABULARY, SEQUENCE = 128, 16
DEFAULTS = f"""
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --bf16
    --seq-length {SEQUENCE} --max-position-embeddings {SEQUENCE}
    --tokenizer-type NullTokenizer --vocab-size {VOCABULARY - 1} --num-workers 0
    --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --save-interval 3 --log-interval 1
    --eval-iters 0 --eval-interval 100 --no-one-logger
    --use-distributed-optimizer --lr 1e-2 --lr-decay-style cosine --lr-warmup-iters 2
    --transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-persist-layer-norm --no-rope-fusion
"""


def datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    if (args := global_vars.get_args()).data_path:
        config = GPTDatasetConfig(
            random_seed=args.seed,
            sequence_length=SEQUENCE,
            blend=get_blend_from_list(args.data_path),
            split=args.split,
            tokenizer=global_vars.get_tokenizer(),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    generator = torch.Generator().manual_seed(0)
    samples = 2 * sizes[0]  # Real datasets too hold more than is asked for.
    return torch.randint(VOCABULARY, (samples, SEQUENCE + 1), generator=generator), None, None


def forward_step(batches: Iterator[Any], model: Any) -> tuple[Any, Callable[..., Any]]:
    text = next(batches)
    if isinstance(text, dict):
        text = torch.cat([text["tokens"], text["labels"][:, -1:]], dim=1)
    text = text.cuda()
    positions = torch.arange(SEQUENCE).expand(len(text), -1).cuda()
    future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1).cuda()
    return model(text[:, :-1], positions, future, labels=text[:, 1:].contiguous()), loss


def loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    mean = token_losses.float().mean()
    return mean, {"lm loss": mean.detach().clone().view(1)}


def build_model(pre_process: bool, post_process: bool, **_: Any) -> Any:
    args = global_vars.get_args()
    config = arguments.core_transformer_config_from_args(args)
    layers = get_gpt_layer_local_spec()
    return GPTModel(config, layers, args.padded_vocab_size, SEQUENCE, pre_process, post_process)


def main() -> None:
    """How much of the setup `pretrain` leaves to its caller changes with each release."""
    sys.argv[1:1] = DEFAULTS.split() + ["--mock-data"] * ("--data-path" not in sys.argv)
    vars(datasets)["is_distributed"] = True  # Built on every rank, so no batch is broadcast.
    kind = ModelType.encoder_or_decoder
    if Version(release) < Version("0.18"):
        pretrain(datasets, build_model, kind, forward_step)
        return
    args = arguments.parse_and_validate_args()
    if Version(release) < Version("0.19"):
        config = argument_utils.pretrain_cfg_container_from_args(args)
        pretrain(config, datasets, build_model, kind, forward_step)
        return
    model = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if Version(release) >= Version("0.20"):
        global_vars.set_run_config(config)
    if Version("0.20") <= Version(release) < Version("0.21"):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    pretrain(config, datasets, kind, forward_step)


if __name__ == "__main__":
    main()
