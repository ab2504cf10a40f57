"""Runs a training script on the selftest's stand-in for a GPU, as a job of one rank."""

import argparse
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence

import placeholders
import torch.distributed as dist

from megatron_ckpt_fix.runtime import settings
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import fork_helper_processes
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import Adam


def prepare(adam: Adam) -> None:
    """Call it before anything imports Megatron."""
    os.environ.update({k: v for k, v in ENVIRONMENT.items() if k != settings.DISABLE})
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    machine.prepare(adam, on_gpu=False)
    placeholders.install()

    from megatron.core.datasets import utils

    utils.compile_helpers = lambda: None  # It runs `make`; wheels hold the result and no Makefile.


def run_script(words: Sequence[str]) -> None:
    sys.argv = list(words)
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adam", choices=("native", "fused"), default="native")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    prepare(options.adam)
    fork_helper_processes()
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", init_method=f"file://{folder}/meet", rank=0, world_size=1)
        run_script([options.script, *options.arguments])
