"""Quicker ways to what Megatron and torch do at a save or a load. See docs/speed.md."""
