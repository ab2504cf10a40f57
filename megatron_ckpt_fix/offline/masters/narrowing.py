"""Decides between weights that are equal, as new norms are, by Megatron's order of parameters.

It only ever drops an option that the order rules out. So if the order holds, what is left alone is
right, even where some parameters were frozen. The matches that needed no order test that it holds.
"""

import bisect
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..reader.catalogue import Item
from .order import Family, Place, Ranks, is_stored_before
from .spans import Span, on_a_way_through, on_every_way

_NEIGHBOURS = 8  # On each side. Those further away rarely rule out more.


class Spot(NamedTuple):
    """A bucket. They sort as Megatron's shards, buffers and buckets do."""

    optimizer: str
    shard: int
    buffer: int
    bucket: int
    size: int


Spans = dict[Spot, list[Span]]
Stage = tuple[str, range]  # An optimizer, and those of its shards.


class OrderFails(Exception):
    """Its text says why the order cannot be trusted."""


def decided(spans: Spans) -> Iterator[tuple[Spot, Span]]:
    return ((spot, span) for spot, span in _certain(spans) if len(span.options) == 1)


def undecided(spans: Spans) -> set[Item]:
    """The options of the spans that have a choice, or a rival."""
    return {
        weight
        for each in spans.values()
        for span, is_certain in zip(each, on_every_way(each), strict=True)
        if not is_certain or len(span.options) > 1
        for weight in span.options
    }


def narrowed(spans: Spans, places: dict[Item, Place]) -> Spans:
    """Raises `OrderFails`. Some spans may still be undecided afterwards."""
    narrower = _Narrower(dict(sorted(spans.items())), places)
    if not narrower.count_confirmations():
        raise OrderFails("no two tensors that their values identify have an order that is known")
    narrower.narrow()
    narrower.count_confirmations()
    narrower.require_whole_families()
    return narrower.spans


class _Narrower:
    def __init__(self, spans: Spans, places: dict[Item, Place]) -> None:
        self.spans, self._places = spans, places
        self._buffers: dict[tuple[str, int, int], list[Spot]] = defaultdict(list)
        for spot in spans:
            self._buffers[spot[:3]].append(spot)
        self._families: dict[Family, set[Item]] = defaultdict(set)
        for weight, place in places.items():
            self._families[place.family].add(weight)
        self._ranks = {name: self._ranks_of(name) for name in sorted({s.optimizer for s in spans})}

    def count_confirmations(self) -> int:
        """Of the order by the decided spans, none of which may contradict it."""
        count = 0
        for spots in self._buffers.values():
            found = decided({spot: self.spans[spot] for spot in spots})
            line = [self._places[span.options[0]] for _, span in found]
            for number, place in enumerate(line):
                for later in line[number + 1 :][:_NEIGHBOURS]:
                    if is_stored_before(later, place):
                        raise OrderFails(f"{later.family[0]} is not where Megatron would put it")
                    count += is_stored_before(place, later)
        return count

    def narrow(self) -> None:
        left, before = self._count_options(), 0
        while left != before:
            self._drop_what_others_hold()
            for spots in self._buffers.values():
                self._drop_what_is_out_of_order(spots)
            left, before = self._count_options(), left

    def require_whole_families(self) -> None:
        """The sizes of parallelism were found on the premise that no rank's part is frozen."""
        held = {w for each in self.spans.values() for span in each for w in span.options}
        for family, weights in self._families.items():
            if not (weights <= held or weights.isdisjoint(held)):
                raise OrderFails(f"only a part of {family[0]} has state")

    def _ranks_of(self, optimizer: str) -> Ranks:
        """The only sizes of parallelism under which its shards would hold what they do."""
        own = {spot: each for spot, each in self.spans.items() if spot.optimizer == optimizer}
        room: Counter[tuple[int, Family]] = Counter(
            (spot.shard, family)
            for spot, each in own.items()
            for span in each
            for family in {self._places[weight].family for weight in span.options}
        )

        offered: dict[int, set[Item]] = defaultdict(set)
        for spot, each in own.items():
            offered[spot.shard].update(*(span.options for span in each))

        def can_hold(shard: int, family: Family, ranks: Ranks) -> bool:
            due = {w for w in self._families[family] if self._places[w].is_held_by(shard, ranks)}
            return due <= offered[shard] and len(due) <= room[shard, family]

        @functools.cache
        def all_can_hold(stage: range, family: Family, ranks: Ranks) -> bool:
            return all(can_hold(shard, family, ranks) for shard in stage)

        def explains(ranks: Ranks) -> bool:
            stages: dict[Family, range] = {}
            for spot, span in _certain(own):
                stage = ranks.stage_of(spot.shard)
                if not any(
                    place.is_held_by(spot.shard, ranks) and all_can_hold(stage, place.family, ranks)
                    for place in map(self._places.__getitem__, span.options)
                ):
                    return False
                place = self._places[span.options[0]]
                is_owned = len(span.options) == 1 and not place.may_be_on_several_stages
                if is_owned and stages.setdefault(place.family, stage) != stage:
                    return False
            return True

        options = set().union(*offered.values())
        experts = math.gcd(*{self._places[weight].experts for weight in options} - {1}) or 1
        shards = len({spot.shard for spot in own})
        choices = (Ranks(t, e) for e in _divisors(shards) for t in _divisors(shards // e))
        found = [ranks for ranks in choices if experts % ranks.expert == 0 and explains(ranks)]
        if len(found) != 1:
            raise OrderFails("its shards do not show how Megatron divided the model among them")
        return found[0]

    def _drop_what_others_hold(self) -> None:
        stages: dict[Family, Stage] = {}
        holders: dict[tuple[str, int, Item], tuple[Spot, int]] = {}
        for spot, span in decided(self.spans):
            if not (place := self._places[span.options[0]]).may_be_on_several_stages:
                stages[place.family] = self._stage(spot)
                holders[spot.optimizer, spot.shard, span.options[0]] = spot, span.start

        def is_free(spot: Spot, span: Span, weight: Item) -> bool:
            place, stage, here = self._places[weight], self._stage(spot), (spot, span.start)
            return (
                stages.get(place.family, stage) == stage
                and place.is_held_by(spot.shard, self._ranks[spot.optimizer])
                and holders.get((spot.optimizer, spot.shard, weight), here) == here
            )

        for spot, each in self.spans.items():
            self._keep(spot, ([w for w in s.options if is_free(spot, s, w)] for s in each))

    def _drop_what_is_out_of_order(self, spots: list[Spot]) -> None:
        own = {spot: self.spans[spot] for spot in spots}
        options = {(spot, s.start, s.size): s.options for spot in spots for s in own[spot]}
        certain = [(spot, span.start, span.size) for spot, span in _certain(own)]
        unsure = {at for at in options if len(options[at]) > 1} | options.keys() - set(certain)
        for at in (*sorted(unsure), *sorted(unsure, reverse=True)):
            number = bisect.bisect_left(certain, at)
            near = certain[max(number - _NEIGHBOURS, 0) : number + _NEIGHBOURS + 1]
            for other in sorted(set(near) - {at}, key=lambda each: len(options[each])):
                if others := options[other]:
                    options[at] = self._in_order_with(options[at], others, at < other)
        for spot in spots:
            self._keep(spot, (options[spot, span.start, span.size] for span in own[spot]))

    def _in_order_with(
        self, options: tuple[Item, ...], others: tuple[Item, ...], is_first: bool
    ) -> tuple[Item, ...]:
        def fit(one: Place, other: Place) -> bool:
            first, second = (one, other) if is_first else (other, one)
            return one is not other and not is_stored_before(second, first)

        theirs = [self._places[weight] for weight in others]
        return tuple(w for w in options if any(fit(self._places[w], other) for other in theirs))

    def _keep(self, spot: Spot, options: Iterable[Iterable[Item]]) -> None:
        pairs = zip(self.spans[spot], options, strict=True)
        kept = on_a_way_through([s._replace(options=tuple(left)) for s, left in pairs], spot.size)
        if not kept:
            raise OrderFails("no arrangement of them is in that order")
        self.spans[spot] = kept

    def _stage(self, spot: Spot) -> Stage:
        return spot.optimizer, self._ranks[spot.optimizer].stage_of(spot.shard)

    def _count_options(self) -> int:
        return sum(len(span.options) for each in self.spans.values() for span in each)


def _certain(spans: Spans) -> Iterator[tuple[Spot, Span]]:
    for spot, each in spans.items():
        yield from ((spot, s) for s, is_so in zip(each, on_every_way(each), strict=True) if is_so)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
