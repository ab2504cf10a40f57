"""Which master weights belong to which chunk of the model's weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...runtime.disk.layout_map import Run
from ..reader import keys
from ..reader.arrays import blocks
from ..reader.catalogue import Item, Tensor
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts
from ..workers import Team
from .buckets import Bucket
from .matching import WEIGHT_DTYPES, Matcher, matcher_for


class Part(NamedTuple):
    """A run of elements, by where it starts in each of the two chunks."""

    master: Item
    master_start: int
    weight_start: int
    elements: int

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """The same elements of the masters and of the weight, a block at a time."""
        for block in blocks(self.elements):
            yield (
                slice(self.master_start + block.start, self.master_start + block.stop),
                slice(self.weight_start + block.start, self.weight_start + block.stop),
            )


class Link(NamedTuple):
    weight: Item
    parts: tuple[Part, ...]  # They cover the weight.


@dataclass
class Links:
    found: list[Link] = field(default_factory=list)
    orphans: list[tuple[str, int]] = field(default_factory=list)  # The masters' key, and count.
    orphan_sizes: set[tuple[str, int]] = field(default_factory=set)  # With each one's type.
    gaps: set[tuple[str, int]] = field(default_factory=set)  # By bucket and start.
    possible_gaps: set[tuple[str, int]] = field(default_factory=set)

    @classmethod
    def of_gaps(cls, buckets: list[Bucket]) -> "Links":
        return cls(
            gaps={(bucket.name, start) for bucket in buckets for start in bucket.gaps},
            possible_gaps={(b.name, start) for b in buckets for start in b.possible_gaps},
        )


def find_links(checkpoint: Checkpoint, buckets: list[Bucket], facts: Facts, team: Team) -> Links:
    links = Links.of_gaps(buckets)
    for key, masters in checkpoint.tensors.items():
        role = keys.role_of(key)
        if role.state in keys.MASTERS and not role.bucket and masters.dtype == "float32":
            found = _by_name(masters, checkpoint.tensors.get(role.weight))
            links.found += found
            if missed := masters.stored_elements - sum(link.weight.elements for link in found):
                links.orphans.append((key, missed))
    comparable = [
        b
        for b in buckets
        if b.weight_dtype in WEIGHT_DTYPES and b.masters.tensor.dtype == "float32"
    ]
    unmapped = _add_by_map(links, comparable, checkpoint)
    for dtype in WEIGHT_DTYPES:
        if alike := [bucket for bucket in unmapped if bucket.weight_dtype == dtype]:
            _add_by_content(links, alike, matcher_for(checkpoint, facts, dtype, team), team)
    return links


def _by_name(masters: Tensor, weights: Tensor | None) -> list[Link]:
    if weights is None or weights.dtype not in WEIGHT_DTYPES:
        return []
    is_flattened = len(masters.shape) == len(weights.shape) + 1
    parts: dict[tuple[int, ...], list[Part]] = {}
    for chunk in masters.chunks:
        # `fully_sharded_model_space` numbers the weight's chunks, and adds an axis along each.
        place, start = (
            (chunk.offsets[:-1], chunk.offsets[-1]) if is_flattened else (chunk.offsets, 0)
        )
        parts.setdefault(place, []).append(Part(chunk, 0, start, chunk.elements))
    links = []
    for weight in (chunk for chunk in weights.chunks if chunk.elements):
        numbers = tuple(at // n for at, n in zip(weight.offsets, weight.sizes, strict=True))
        own = parts.get(numbers if is_flattened else weight.offsets, [])
        ends = [part.weight_start + part.elements for part in own]
        covers = [0, *ends] == [*(part.weight_start for part in own), weight.elements]
        if covers and (is_flattened or own[0].master.sizes == weight.sizes):
            links.append(Link(weight, tuple(own)))
    return links


def _add_by_map(links: Links, buckets: list[Bucket], checkpoint: Checkpoint) -> list[Bucket]:
    """Gives the other buckets: also those with a parameter whose weights the map does not find."""
    if not any(bucket.contents for bucket in buckets):
        return buckets
    weights = {
        (key, chunk.offsets, chunk.sizes): chunk
        for key, tensor in checkpoint.tensors.items()
        if tensor.dtype in WEIGHT_DTYPES and not keys.is_optimizer(key)
        for chunk in tensor.chunks
    }
    others: list[Bucket] = []
    copies: list[Link] = []
    for bucket in buckets:
        runs = [each for each in bucket.contents or () if isinstance(each, Run)]
        if (
            not bucket.contents
            or len(runs) < len(bucket.contents)
            or any((r.key, *r.box) not in weights for r in runs)
        ):
            others.append(bucket)
            continue
        for run in runs:
            link = _link(bucket, run.start, weights[(run.key, *run.box)])
            (copies if run.is_copy else links.found).append(link)
    links.found += copies  # A weight is rebuilt from its first link.
    return others


def _link(bucket: Bucket, start: int, weight: Item) -> Link:
    pieces = bucket.masters.pieces(start, weight.elements)
    return Link(weight, tuple(Part(c, at, c.offsets[0] + at - start, n) for c, at, n in pieces))


def _add_by_content(links: Links, buckets: list[Bucket], matcher: Matcher, team: Team) -> None:
    walks = team.map("Matching master weights", matcher.walk, buckets)
    for bucket, matches in zip(buckets, walks, strict=True):
        for start, elements, weight, possible_sizes in matches:
            if weight is None:
                links.orphans.append((bucket.masters.tensor.key, elements))
                links.orphan_sizes.update((bucket.weight_dtype, size) for size in possible_sizes)
                continue
            links.found.append(link := _link(bucket, start, weight))
            links.possible_gaps -= {(bucket.name, part.master.offsets[0]) for part in link.parts}
            if start + elements in bucket.possible_gaps:
                links.gaps.add((bucket.name, start + elements))
