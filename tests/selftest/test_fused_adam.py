"""The choice of the Adam class on a GPU."""

import sys
from unittest import mock

import pytest

from megatron_ckpt_fix.selftest import fused_adam


def test_a_transformer_engine_without_kernels_counts_as_missing(tmp_path, monkeypatch):
    (tmp_path / "transformer_engine.py").write_text("raise RuntimeError('an empty meta package')")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules, apex=None):
        assert fused_adam.use_installed() is None
        with pytest.raises(ImportError):  # The one error that Megatron expects.
            import transformer_engine  # noqa: F401
