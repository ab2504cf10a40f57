"""`diff`: in what two checkpoints differ."""

import filecmp
import functools
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runtime.disk.layout_map import ShardMap
from ...runtime.errors import CheckpointFixError
from ..masters.buckets import buckets_of
from ..masters.links import Links, find_links
from ..masters.pieces import PieceReader
from ..reader import keys
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts, read_facts
from ..reader.files import companions, open_complete
from ..reader.step_folders import locate_one
from ..workers import Team
from .comparison import Tally, Tolerance
from .layouts import plan_for
from .objects import Compared, Difference, Pair, compare_objects
from .optimizer_settings import compare_settings
from .optimizer_state import are_one_type, by_model_tensor, with_every_copy
from .tensors import Stored, compare_piece, overlaps

# They describe the buckets, whose padded sizes depend on the number of data-parallel ranks.
_BOOKKEEPING = "*optimizer.distributed.*.per_bucket_numel*"
_NOTE_OF_STREAMS = "common.ckpt_fix_rng_shards"  # It only repeats the grid of those shards.
# These say only how the state is stored, or are compared in another way once it is translated.
_OF_THE_FORMAT = (
    "*optimizer.distributed.*.optimizer",
    "*optimizer.distributed.*.grad_scaler",
    "common.optimizer",
    "common.content_metadata.distrib_optim_*",
    "common.content_metadata.chained_optim_avoid_prefix",
)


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
        self._plan = plan_for(self._sides, self._facts, team)
        self._result.notes += self._plan.notes
        self._skipped: set[str] = set()

    def run(self) -> Diff:
        result = self._result
        self._compare_tensors()
        self._compare_objects()
        if self._plan.is_translated:
            self._take(compare_settings(self._facts, self._plan.maps, self._tolerance, self._skips))
        self._compare_files()
        self._skipped.update(map(self._skips, self._plan.unplaced))
        result.differences.sort(key=lambda difference: difference.key)
        result.not_compared = [
            " --ignore ".join([f"{reason} To leave it out, add", *map(shlex.quote, patterns)])
            for reason, patterns in self._plan.obstacles.items()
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
        of_the_format = _OF_THE_FORMAT * self._plan.is_translated
        for pattern in (*self._ignore, _BOOKKEEPING, _NOTE_OF_STREAMS, *of_the_format):
            if keys.matches(key, pattern):
                return pattern
        for reason, patterns in self._plan.obstacles.items():
            if any(keys.matches(key, pattern) for pattern in patterns):
                return reason
        return ""

    def _is_wanted(self, key: str) -> bool:
        reason = self._skips(key)
        self._skipped.add(reason)
        return not reason

    def _compare_tensors(self) -> None:
        pairs = self._comparable_tensors()
        tasks = sorted((t for pair in pairs for t in overlaps(*pair)), key=lambda t: t.piece)
        first, second = (PieceReader(side, checks_crcs=False) for side in self._sides)
        compare = functools.partial(compare_piece, first, second, self._tolerance)
        tallies: dict[str, Tally] = defaultdict(Tally)
        found = self._team.map("Comparing tensors", compare, tasks, lambda task: task.cost)
        for task, tally in zip(tasks, found, strict=True):
            tallies[task.key] = tallies[task.key].plus(tally)
        for a, b in pairs:
            self._report_tensor(a, b, tallies[a.key])

    def _comparable_tensors(self) -> list[tuple[Stored, Stored]]:
        """Reports the others."""
        one, other = map(self._tensors, self._sides, self._facts, self._plan.maps)
        pairs = []
        for key in one | other:
            a, b = one.get(key), other.get(key)
            names = [tensor.key for tensor in (a, b) if tensor]
            if not all(map(self._is_wanted, names)):
                continue
            if a and b and a.shape == b.shape and self._have_one_type(a, b):
                pairs.append((a, b))
            else:
                self._add(Difference(names[0], a and str(a), b and str(b)))
        return pairs

    def _tensors(self, side: Checkpoint, facts: Facts, maps: list[ShardMap]) -> dict[str, Stored]:
        """By keys that are the same on both sides, and without the padding."""
        gaps, found, padding = self._gaps(side, facts, maps), {}, 0
        plan = self._plan
        for key, tensor in side.tensors.items():
            role = keys.role_of(key)
            chunks = [
                c for c in tensor.chunks if not (role.bucket and (role.bucket, *c.offsets) in gaps)
            ]
            if role.bucket and not self._skips(key):
                padding += tensor.stored_elements - sum(chunk.elements for chunk in chunks)
            is_mapped = role.bucket and (plan.has_same_maps or plan.is_translated)
            if not (is_mapped or (role.weight and plan.is_translated)):
                found[keys.neutral(key)] = Stored.of(tensor, chunks)
        self._result.padding = max(self._result.padding, padding)
        if plan.is_translated:
            return found | self._team.on_every_rank(lambda: by_model_tensor(side, maps))
        return found | with_every_copy(side, maps) if plan.has_same_maps else found

    def _have_one_type(self, a: Stored, b: Stored) -> bool:
        is_reformatted = self._facts[0].format != self._facts[1].format and keys.is_optimizer(a.key)
        return are_one_type(a.dtype, b.dtype) if is_reformatted else a.dtype == b.dtype

    def _report_tensor(self, a: Stored, b: Stored, tally: Tally) -> None:
        self._result.tensors += 1
        self._result.elements += tally.compared
        if tally.differing:
            self._add(Difference(a.key, str(a), str(b), tally))
        elif tally.compared < max(a.elements, b.elements) and not self._are_whole(a, b):
            shared = f"stored elements, {tally.compared:,} of them shared"
            self._add(Difference(a.key, f"{a.elements:,} {shared}", f"{b.elements:,} {shared}"))

    def _are_whole(self, *tensors: Stored) -> bool:
        """Then one side has only failed to tell some padding from state."""
        listed = (side.tensors.get(t.key) for side, t in zip(self._sides, tensors, strict=True))
        return all(tensor and tensor.is_complete for tensor in listed)

    def _gaps(self, side: Checkpoint, facts: Facts, maps: list[ShardMap]) -> set[tuple[str, int]]:
        buckets = buckets_of(side, maps)
        doubtful = [bucket for bucket in buckets if bucket.possible_gaps]
        settled = find_links(side, doubtful, facts, self._team).gaps if doubtful else set()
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
            self._take(found)

    def _take(self, found: Compared) -> None:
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


def _objects(checkpoint: Checkpoint) -> dict[str, Item]:
    common = checkpoint.common
    return {"common" if item == common else item.key: item for item in checkpoint.pickled_items}
