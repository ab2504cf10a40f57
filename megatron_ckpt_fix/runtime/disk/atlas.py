"""The maps of all shards together: where the optimizer's state of any part of a tensor is kept."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy

from .boxes import Box
from .layout_map import Run, ShardMap

_OF_LAYOUT = re.compile(r"(?:chained_\d+\.)*optimizer\.distributed\.dp_group_idx_\d+$")


class Source(NamedTuple):
    shard: str
    run: Run


def owner_of(shard: str) -> str:
    """What a framework has put in front of the keys, to tell its models' optimizers apart."""
    return _OF_LAYOUT.sub("", shard)


class Atlas:
    """Takes the maps of one owner. Of a box that several shards hold, it keeps one."""

    def __init__(self, maps: Iterable[ShardMap]) -> None:
        self.maps = {each.shard: each for each in maps}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.interleaved: dict[str, int] = {}
        self.unplaced = {each.key for shard in self.maps.values() for each in shard.unplaced}
        boxes: dict[str, dict[Box, Source]] = defaultdict(dict)
        for name, shard in sorted(self.maps.items()):
            self.shapes |= shard.shapes
            self.interleaved.update(shard.interleaved)
            for run in shard.runs:
                known = boxes[run.key].get(run.box)
                if not known or (known.run.is_copy and not run.is_copy):
                    boxes[run.key][run.box] = Source(name, run)
        self.sources = {key: list(each.values()) for key, each in boxes.items()}
        self._corners = functools.cache(self._corners_of)

    def sources_of(self, key: str, box: Box) -> list[Source]:
        """Those that share an element with the box. A stack of experts has thousands."""
        starts, ends = self._corners(key)
        meets = ((starts < box.end) & (ends > box.offset)).all(axis=1)
        return [self.sources[key][number] for number in numpy.flatnonzero(meets)]

    def covers(self, key: str, box: Box) -> bool:
        """As far as the box lies within the saved tensor."""
        held = sum(source.run.box.shared_with(box).size for source in self.sources_of(key, box))
        return held == box.shared_with(Box.all_of(self.shapes[key])).size

    def _corners_of(self, key: str) -> tuple[Any, Any]:
        boxes = [source.run.box for source in self.sources[key]]
        return numpy.array([box.offset for box in boxes]), numpy.array([box.end for box in boxes])
