"""Helpers that the checkpoint fixes of megatron-ckpt-fix call."""
