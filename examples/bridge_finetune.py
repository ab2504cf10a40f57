"""Megatron-Bridge's `pretrain` from a Hugging Face model's weights, on a text file."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import bridge_pretrain
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from transformers import AutoTokenizer

import megatron_ckpt_fix  # noqa: F401

SEQUENCE = 64


def tokenize(text: Path, model: str, prefix: str) -> None:
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    tokens = AutoTokenizer.from_pretrained(model).encode(" ".join(text.read_text().split()))
    builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")


def configure(options: argparse.Namespace, data: str) -> Any:
    settings = bridge_pretrain.configure(options)
    settings.model = AutoBridge.from_hf_pretrained(options.model).to_megatron_provider()
    vars(settings.model).update(bridge_pretrain.PLAIN_LAYERS, seq_length=SEQUENCE)
    settings.optimizer.lr = 1e-5
    settings.tokenizer = config.TokenizerConfig(
        tokenizer_type="HuggingFaceTokenizer", tokenizer_model=options.model
    )
    settings.dataset = config.GPTDatasetConfig(
        seq_length=SEQUENCE, blend=([data], None), **bridge_pretrain.LOADING
    )
    return settings


if __name__ == "__main__":
    parser = bridge_pretrain.make_parser(__doc__)
    parser.add_argument("--model", required=True, metavar="DIR", help="the downloaded model")
    parser.add_argument("--text", required=True, type=Path, metavar="FILE", help="what to train on")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tokenize(options.text, options.model, f"{folder}/text")
        pretrain(configure(options, f"{folder}/text"), forward_step)
