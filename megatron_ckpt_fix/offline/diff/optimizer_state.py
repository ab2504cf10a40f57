"""The optimizer's state by model tensor, under the keys that `fully_reshardable` gives it."""

from collections import Counter
from collections.abc import Iterator

from ...runtime.disk.atlas import Atlas
from ...runtime.disk.boxes import Box
from ...runtime.disk.layout_map import Run, ShardMap
from ..masters.flattened import cells_of, flattened_shapes
from ..masters.pieces import MappedState
from ..reader import keys
from ..reader.checkpoint import Checkpoint
from .tensors import Stored

# Megatron gathers all state into float32, which holds each value of these types.
_WIDENED = ("float32", "bfloat16", "float16", "int16")


def name_of(state: str, key: str) -> str:
    return f"optimizer.state.{state}.{key}"


def are_one_type(a: str, b: str) -> bool:
    """For two formats."""
    return a == b or ("float32" in (a, b) and a in _WIDENED and b in _WIDENED)


def by_model_tensor(checkpoint: Checkpoint, maps: list[ShardMap]) -> dict[str, Stored]:
    """Of a replicated parameter, it has the copy that a load on another layout takes."""
    found: dict[tuple[str, str], Stored] = {}
    for state, key, stored in (*_named(checkpoint), *_mapped(checkpoint, maps)):
        # Optimizers of a chain may each have some layers of a tensor.
        found.setdefault((state, key), stored._replace(pieces=[])).pieces.extend(stored.pieces)
    named = {}
    for (state, key), stored in found.items():
        # The formats name the masters in three ways, and CPU offload may store them twice.
        masters = (each for each in keys.MASTERS if (each, key) in found)
        if state not in keys.MASTERS or state == next(masters):
            name = name_of("param" if state in keys.MASTERS else state, key)
            named[name] = stored._replace(key=name)
    return named


def with_every_copy(checkpoint: Checkpoint, maps: list[ShardMap]) -> dict[str, Stored]:
    """For two checkpoints of one layout. A new first axis numbers the copies of a parameter."""
    atlas = Atlas(maps)
    mapped, found = MappedState(checkpoint, atlas), dict[str, Stored]()
    states = {key: mapped.states_of(key) for key in atlas.sources}
    copies: Counter[tuple[str, Box]] = Counter()
    for shard, run in sorted(_runs(maps), key=lambda each: (each[0], *each[1][:2])):
        for state, dtype in states[run.key].items():
            name = name_of(state, run.key)
            stored = found.setdefault(name, Stored(name, dtype, atlas.shapes[run.key], []))
            for piece in mapped.pieces_of(shard, run, state):
                box = Box((copies[run.key, run.box], *piece.box.offset), (1, *piece.box.shape))
                stored.pieces.append(piece._replace(box=box))
        copies[run.key, run.box] += 1
    return found


def _named(checkpoint: Checkpoint) -> Iterator[tuple[str, str, Stored]]:
    roles = {key: role for key in checkpoint.tensors if (role := keys.role_of(key)).weight}
    shapes = flattened_shapes(checkpoint) if roles else {}
    for key, role in roles.items():
        tensor = checkpoint.tensors[key]
        if key in shapes:
            pieces = [piece for cell in cells_of(tensor, shapes[key]).values() for piece in cell]
            yield role.state, role.weight, Stored(key, tensor.dtype, shapes[key], pieces)
        else:
            yield role.state, role.weight, Stored.of(tensor, tensor.chunks)


def _mapped(checkpoint: Checkpoint, maps: list[ShardMap]) -> Iterator[tuple[str, str, Stored]]:
    atlas = Atlas(maps)
    mapped = MappedState(checkpoint, atlas)
    for key, sources in atlas.sources.items():
        for state, dtype in mapped.states_of(key).items():
            pieces = [piece for source in sources for piece in mapped.pieces_of(*source, state)]
            yield state, key, Stored(key, dtype, atlas.shapes[key], pieces)


def _runs(maps: list[ShardMap]) -> Iterator[tuple[str, Run]]:
    return ((shard.shard, run) for shard in maps for run in shard.runs)
