"""Edits Python source by syntax tree, in memory or on disk. Knows nothing of Megatron."""
