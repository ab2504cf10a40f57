"""Reads `torch_dist` checkpoints on disk, without torch or Megatron. Private: use the commands."""
