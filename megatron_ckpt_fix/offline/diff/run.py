"""`diff`: in what two checkpoints differ."""

import filecmp
import functools
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runtime.errors import CheckpointFixError
from ..masters.buckets import buckets_of
from ..masters.links import Links, find_links
from ..reader import keys
from ..reader.catalogue import Item, Tensor
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts, read_facts
from ..reader.files import companions, open_complete
from ..reader.step_folders import locate_one
from ..workers import Team
from .comparison import Tally, Tolerance
from .layouts import incomparable
from .objects import Difference, Pair, compare_objects
from .tensors import compare_chunk, describe, overlaps

# They describe the buckets, whose padded sizes depend on the number of data-parallel ranks.
_BOOKKEEPING = "*optimizer.distributed.*.per_bucket_numel*"


@dataclass
class Diff:
    a: str
    b: str
    tensors: int = 0
    elements: int = 0
    values: int = 0  # In objects, and whole files.
    padding: int = 0  # Elements that were masked.
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diff(
    a: str, b: str, team: Team, tolerance: Tolerance | None = None, ignore: Sequence[str] = ()
) -> Diff:
    return _Differ(a, b, team, tolerance, ignore).run()


class _Differ:
    def __init__(
        self, a: str, b: str, team: Team, tolerance: Tolerance | None, ignore: Sequence[str]
    ) -> None:
        self._team, self._tolerance, self._ignore = team, tolerance, ignore
        locations = locate_one(a), locate_one(b)
        self._first, self._second = self._sides = [open_complete(p.folder, team) for p in locations]
        self._facts = [
            read_facts(c, p.name, team) for c, p in zip(self._sides, locations, strict=True)
        ]
        self._result = Diff(str(locations[0].folder), str(locations[1].folder))
        self._result.notes += [note for location in locations for note in location.notes]
        self._obstacles = incomparable(self._first, self._second, self._facts)
        self._skipped: set[str] = set()

    def run(self) -> Diff:
        result = self._result
        self._compare_tensors()
        self._compare_objects()
        self._compare_files()
        result.differences.sort(key=lambda difference: difference.key)
        result.not_compared = [
            " --ignore ".join([f"{reason} To leave it out, add", *map(shlex.quote, patterns)])
            for reason, patterns in self._obstacles.items()
            if reason in self._skipped
        ]
        unused = (pattern for pattern in self._ignore if pattern not in self._skipped)
        result.notes += [
            f"--ignore {pattern} matched no key, or only keys that were left out already."
            for pattern in unused
        ]
        if not (result.tensors or result.values or result.differences or result.not_compared):
            raise CheckpointFixError("--ignore leaves nothing to compare")
        return result

    def _skips(self, key: str) -> str:
        """The pattern or the reason for which the key is left out, if it is."""
        for pattern in (*self._ignore, _BOOKKEEPING):
            if keys.matches(key, pattern):
                return pattern
        for reason, patterns in self._obstacles.items():
            if any(keys.matches(key, pattern) for pattern in patterns):
                return reason
        return ""

    def _is_wanted(self, key: str) -> bool:
        reason = self._skips(key)
        self._skipped.add(reason)
        return not reason

    def _compare_tensors(self) -> None:
        pairs, tasks, expected = self._comparable_tensors(), [], {}
        gaps = [self._gaps(*side) for side in zip(self._sides, self._facts, strict=True)]
        for a, b in pairs:
            chunks = _without(gaps[0], a), _without(gaps[1], b)
            tasks += overlaps(*chunks)
            expected[a.key] = max(sum(chunk.elements for chunk in each) for each in chunks)
            self._result.padding += max(a.stored_elements, b.stored_elements) - expected[a.key]
        tasks.sort(key=lambda task: task.chunk)
        compare = functools.partial(compare_chunk, self._first, self._second, self._tolerance)
        tallies: dict[str, Tally] = defaultdict(Tally)
        found = self._team.map("Comparing tensors", compare, tasks, lambda task: task.chunk.length)
        for task, tally in zip(tasks, found, strict=True):
            tallies[task.chunk.key] = tallies[task.chunk.key].plus(tally)
        for a, b in pairs:
            self._report_tensor(a, b, tallies[a.key], expected[a.key])

    def _comparable_tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Reports the others."""
        one, other = ({keys.neutral(k): t for k, t in c.tensors.items()} for c in self._sides)
        pairs = []
        for key in one | other:
            a, b = one.get(key), other.get(key)
            names = [tensor.key for tensor in (a, b) if tensor]
            if not all(map(self._is_wanted, names)):
                continue
            if a and b and (a.dtype, a.shape) == (b.dtype, b.shape):
                pairs.append((a, b))
            else:
                self._add(Difference(names[0], a and describe(a), b and describe(b)))
        return pairs

    def _report_tensor(self, a: Tensor, b: Tensor, tally: Tally, expected: int) -> None:
        self._result.tensors += 1
        self._result.elements += tally.compared
        if tally.differing:
            self._add(Difference(a.key, describe(a), describe(b), tally))
        elif tally.compared < expected and not (a.is_complete and b.is_complete):
            shared = f"stored elements, {tally.compared:,} of them shared"
            one, other = (f"{tensor.stored_elements:,} {shared}" for tensor in (a, b))
            self._add(Difference(a.key, one, other))

    def _gaps(self, checkpoint: Checkpoint, facts: Facts) -> set[tuple[str, int]]:
        buckets = buckets_of(checkpoint)
        doubtful = [bucket for bucket in buckets if bucket.possible_gaps]
        settled = find_links(checkpoint, doubtful, facts, self._team).gaps if doubtful else set()
        return Links.of_gaps(buckets).gaps | settled

    def _compare_objects(self) -> None:
        one, other = map(_objects, self._sides)
        pairs = []
        for key in filter(self._is_wanted, one | other):
            if key in one and key in other:
                pairs.append(Pair(key, one[key], other[key]))
            else:
                a, b = ("an object" if key in each else None for each in (one, other))
                self._add(Difference(key, a, b))
        first, second = self._sides
        compare = functools.partial(compare_objects, first, second, self._tolerance, self._skips)
        for found in self._team.map("Comparing objects", compare, pairs, lambda p: p.a.length):
            self._result.values += found.values
            self._result.differences += found.differences
            self._skipped |= found.skipped

    def _compare_files(self) -> None:
        one, other = map(companions, self._sides)
        for name in filter(self._is_wanted, one | other):
            a, b = one.get(name), other.get(name)
            self._result.values += bool(a and b)
            if not (a and b and filecmp.cmp(a, b, shallow=False)):
                sizes = [f"a file of {p.stat().st_size:,} bytes" if p else None for p in (a, b)]
                self._add(Difference(name, sizes[0], sizes[1]))

    def _add(self, difference: Difference) -> None:
        self._result.differences.append(difference)


def _without(gaps: set[tuple[str, int]], tensor: Tensor) -> list[Item]:
    bucket = keys.role_of(tensor.key).bucket
    return [chunk for chunk in tensor.chunks if not (bucket and (bucket, *chunk.offsets) in gaps)]


def _objects(checkpoint: Checkpoint) -> dict[str, Item]:
    common = checkpoint.common
    return {"common" if item == common else item.key: item for item in checkpoint.pickled_items}
