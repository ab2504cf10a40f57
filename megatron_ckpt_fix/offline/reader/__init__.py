"""Opens a checkpoint, and hands out its index, objects and tensors."""
