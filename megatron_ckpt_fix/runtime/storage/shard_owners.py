"""Which rank wrote which shard of a checkpoint."""

import itertools
import os
from pathlib import Path

from ..collectives import rank


def own_shards(folder: Path, separation_hint: str = "") -> list[str]:
    """Found without listing the folder. Rank 0 sees to any file that is named in another way."""
    names: list[str] = []
    for number in itertools.count():
        spellings = {f"{prefix}__{rank()}_{number}.distcp" for prefix in ("", separation_hint)}
        found = sorted(name for name in spellings if os.path.lexists(folder / name))
        if not found:
            break
        names += found
    return names
