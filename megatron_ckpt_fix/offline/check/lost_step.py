"""Tells a step that was never saved from a save before the first update."""

from ..reader import keys
from ..reader.arrays import BLOCK, chunk_bits, flat
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts
from ..reader.rank_zero import RankZero
from ..workers import Team
from .findings import Report


def check_step_is_saved(checkpoint: Checkpoint, facts: Facts, team: Team, report: Report) -> None:
    is_a_tensor = any(keys.role_of(key).state == "step" for key in checkpoint.tensors)
    if facts.steps or is_a_tensor or not RankZero(checkpoint, facts).has_adam:
        return

    def has_moved(chunk: Item) -> bool:
        return bool(flat(chunk_bits(checkpoint, chunk))[:BLOCK].any())

    chunks = [
        chunk
        for key, tensor in checkpoint.tensors.items()
        if (role := keys.role_of(key)).weight and role.state in keys.SECOND_MOMENTS
        for chunk in tensor.chunks[:1]
    ]
    if any(team.map("Looking for updates", has_moved, chunks)):
        report.add("step-lost", "Adam has made updates, but the checkpoint holds no step")
