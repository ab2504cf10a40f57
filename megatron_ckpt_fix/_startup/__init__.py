"""Holds only what `megatron-ckpt-fix run` puts on the path of the processes that it starts."""
