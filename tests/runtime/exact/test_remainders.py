import pytest
import torch

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.runtime.exact.remainders import as_stored_master

REMAINDERS = {"master_param": torch.zeros(1, dtype=torch.int16)}


def test_every_remainder_survives_fp32():
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    restored = as_stored_master(REMAINDERS, every.float())
    assert restored.dtype == torch.int16 and restored.equal(every)


def test_whole_master_weights_are_not_taken_for_remainders():
    with pytest.raises(CheckpointFixError, match="store_param_remainders=False"):
        as_stored_master(REMAINDERS, torch.tensor([1.0, 0.25]))
