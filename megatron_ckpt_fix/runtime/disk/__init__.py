"""The formats of a checkpoint's files. Nothing here needs torch."""
