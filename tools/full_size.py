"""Resumes a model of Qwen3-0.6B's shape: 8 steps against 4 + 4."""

import sys
import tempfile
from pathlib import Path

from megatron_ckpt_fix.selftest.request import Trial, Variant
from megatron_ckpt_fix.selftest.runner import count_gpus, run_trials
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

QWEN3 = Shape(
    layers=28,
    hidden=1024,
    ffn=3072,
    heads=16,
    kv_heads=8,
    head_size=128,
    vocabulary=151_936,
    qwen=True,
    rotary=True,
)


def main() -> int:
    trial = Trial(
        Scenario("full-size", "native", shape=QWEN3, tied=True), {"fixed": Variant("", "")}
    )
    with tempfile.TemporaryDirectory() as folder:
        (result,) = run_trials([trial], Path(folder), count_gpus(), timeout=3600)
    judgement = result.judgements["fixed"]
    print(judgement, judgement.detail)
    return 0 if judgement.outcome == "exact" else 1


if __name__ == "__main__":
    sys.exit(main())
