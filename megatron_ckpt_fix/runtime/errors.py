"""The base of every error that the checkpoint fixes raise."""


class CheckpointFixError(RuntimeError):
    """Says what happened, where, and what to do."""


class Damaged(CheckpointFixError):
    """A file of a checkpoint is missing, or is not what was saved."""
