"""`convert`: a checkpoint that stock Megatron loads on any layout, written without torch."""
