"""What the names of Megatron's tensors say about the order and the ranks of their parameters."""

import functools
import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from ..reader.catalogue import Item, Tensor

_ATTENTION_NORM = "(norm)"  # Transformer Engine has it after `linear_proj`, and Megatron before.
# Each is an order in which every release registers those parts of a module, whatever the backend.
_ORDERS = (
    ("embedding", "decoder", "mtp", "output_layer"),
    ("word_embeddings", "position_embeddings", "tokentype_embeddings"),
    ("layers", "final_layernorm", "final_norm"),
    ("enorm", "hnorm", "eh_proj", "transformer_layer", "mtp_model_layer", "final_layernorm"),
    ("input_layernorm", "pre_mlp_layernorm", "mlp"),
    ("self_attention", "pre_mlp_layernorm", "mlp"),
    ("linear_proj", "linear_qkv", "q_layernorm", "k_layernorm"),
    (_ATTENTION_NORM, "linear_qkv", "q_layernorm", "k_layernorm"),
    ("linear_proj", "linear_q_up_proj", "linear_kv_up_proj", "q_layernorm", "kv_layernorm"),
    ("router", "experts", "shared_experts"),
    ("linear_fc1", "linear_fc2"),
    ("linear_in", "linear_out"),  # Megatron-Bridge's adapters.
    ("layer_norm_weight", "layer_norm_bias", "weight", "bias"),
)
_PAIRS = {pair for order in _ORDERS for pair in itertools.combinations(order, 2)}
_PART = re.compile(r"(?<=\bweight)(_[wv]|\.\w+)$|(?<=\bbias)(_[wv]|\.\w+)$")
_EXPERT = re.compile(r"(?<=\bexperts\.)(experts|\d+)\.(.+)")
_ON_SEVERAL_STAGES = re.compile(r"(^|\.)(embedding|output_layer)\.")

Path = tuple[str | int, ...]
Family = tuple[str, int]  # A tensor's key, and a layer in it.


class Ranks(NamedTuple):
    """The sizes of parallelism within a pipeline stage. Shards count tensor ranks fastest."""

    tensor: int
    expert: int

    def stage_of(self, shard: int) -> range:
        """The shards of the same pipeline stage."""
        size = self.tensor * self.expert
        return range(shard - shard % size, shard - shard % size + size)


class Place(NamedTuple):
    """Where a chunk of the weights is in the model."""

    path: Path  # The same for all parts of one parameter, on all tensor-parallel ranks.
    family: Family
    expert: int
    experts: int
    part: int  # Among the chunks of this layer and expert.
    parts: int

    @property
    def may_be_on_several_stages(self) -> bool:
        return bool(_ON_SEVERAL_STAGES.search(self.family[0]))

    def is_held_by(self, shard: int, ranks: Ranks) -> bool:
        """The halves of a gated MLP are each divided among the ranks."""
        expert_rank, tensor_rank = divmod(shard % (ranks.tensor * ranks.expert), ranks.tensor)
        return (
            self.parts == 1
            or (self.parts % ranks.tensor == 0 and self.part % ranks.tensor == tensor_rank)
        ) and (self.experts == 1 or self.expert * ranks.expert // self.experts == expert_rank)


def places_of(tensors: list[Tensor]) -> dict[Item, Place]:
    places = {}
    keys = {tensor.key for tensor in tensors}
    for tensor in tensors:
        prefix, is_embedding, _ = tensor.key.partition("embedding.word_embeddings.")
        # A tied output layer is stored under the embedding's name, so that can be anywhere.
        is_tied = is_embedding and f"{prefix}output_layer.weight" not in keys
        template = ("(tied)",) if is_tied else _template(tensor.key)
        axes = template.count(None)
        if axes >= len(tensor.shape) or any(c.sizes[:axes] != (1,) * axes for c in tensor.chunks):
            template, axes = (tensor.key,), 0  # It is not stacked as Megatron would.
        has_experts = bool(axes) and "experts.experts." in tensor.key
        stacks: dict[tuple[int, ...], list[Item]] = defaultdict(list)
        for chunk in tensor.chunks:
            stacks[chunk.offsets[:axes]].append(chunk)
        for indices, chunks in stacks.items():
            numbers = iter(indices)
            path = tuple(next(numbers) if name is None else name for name in template)
            family = tensor.key, indices[0] if axes > has_experts else 0
            expert = (indices[-1], tensor.shape[axes - 1]) if has_experts else (0, 1)
            for number, chunk in enumerate(chunks):
                places[chunk] = Place(path, family, *expert, number, len(chunks))
    return places


def is_stored_before(one: Place, other: Place) -> bool:
    """Whether a buffer that holds both must hold `one` first. False if the names do not tell.

    A buffer holds the parameters from the last to the first, and each one's parts in their order.
    """
    if one.path != other.path:
        return _is_registered_before(other.path, one.path)
    if one.family == other.family:
        return one.part < other.part
    return one.family[0].endswith("_w") and other.family[0].endswith("_v")


@functools.lru_cache(maxsize=1 << 16)
def _is_registered_before(one: Path, other: Path) -> bool:
    for a, b in zip(one, other, strict=False):
        if a != b:
            return a < b if isinstance(a, int) and isinstance(b, int) else (a, b) in _PAIRS
    return False


def _template(key: str) -> tuple[str | int | None, ...]:
    """The parameter's path, with None for the number along each axis that stacks parameters."""
    key = _PART.sub("", key).replace("linear_qkv.layer_norm_", f"{_ATTENTION_NORM}.")
    tail: list[str | int | None] = []
    # Grouped experts go by tensor, and others by expert. Both have one tensor's experts in order.
    if found := _EXPERT.search(key):
        key, tail = key[: found.start() - 1], [found[2], _number(found[1])]
    names: list[str | int | None] = []
    for name in key.split("."):
        number = _number(name)
        if names[-1:] == ["layers"] and number is None:
            names.append(None)
        names.append(name if number is None else number)
    return (*names, *tail)


def _number(name: str) -> int | None:
    return int(name) if re.fullmatch("[0-9]{1,18}", name) else None
