"""Every way in which the weights could make up a bucket, going by the values of its masters."""

import heapq
from typing import NamedTuple

import numpy

from ..reader.arrays import Array
from ..reader.catalogue import Item
from .buckets import Bucket
from .matching import HEAD, LEAST_PART, Matcher


class Span(NamedTuple):
    """A range of a bucket, with the chunks of the weights that it may be the state of."""

    start: int
    size: int
    onward: tuple[int, ...]  # Where the next one may start: at its end, or after a gap.
    options: tuple[Item, ...]


def spans_of(bucket: Bucket, matcher: Matcher, is_exact: bool) -> list[Span]:
    """By their first elements alone, and in order. Some may lead nowhere."""
    spans, ends = [], set(bucket.ends)
    waiting, seen = sorted(bucket.sure_starts), set(bucket.sure_starts)
    while waiting:
        at = heapq.heappop(waiting)
        room = bucket.room_at(at)
        head = bucket.masters.read(at, min(room, HEAD))
        may_be_a_part = not _is_flat(head.view(numpy.float32))
        for size in (n for n in matcher.sizes if n <= room):
            # Megatron stores some parameters in parts, such as the halves of a gated MLP.
            if not ({at + size, at + 2 * size} & ends or (may_be_a_part and size >= LEAST_PART)):
                continue
            found = matcher.starting_as(head, size) if is_exact else matcher.near(bucket, at, size)
            if found:
                spans.append(Span(at, size, bucket.starts_after(at + size), found))
                for start in set(spans[-1].onward) - seen - {bucket.size}:
                    seen.add(start)
                    heapq.heappush(waiting, start)
    return spans


def on_a_way_through(spans: list[Span], size: int) -> list[Span]:
    """Those that have an option, and can be joined with others to fill the bucket."""
    reached, leading, forward, kept = {0}, {size}, [], []
    for span in spans:
        if span.options and span.start in reached:
            reached.update(span.onward)
            forward.append(span)
    for span in reversed(forward):
        if onward := tuple(at for at in span.onward if at in leading):
            leading.add(span.start)
            kept.append(span._replace(onward=onward))
    return kept[::-1]


def on_every_way(spans: list[Span]) -> list[bool]:
    """Takes what `on_a_way_through` gives."""
    reach, found = 0, []
    for number, span in enumerate(spans):
        has_rival = any(other.start == span.start for other in spans[number + 1 : number + 2])
        found.append(reach <= span.start and not has_rival)
        reach = max(reach, *span.onward)
    return found


def _is_flat(values: Array) -> bool:
    """As norms and new biases are. Any smaller one would match each part of these."""
    with numpy.errstate(all="ignore"):
        return not values.std() > abs(values.mean())
