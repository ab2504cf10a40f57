"""Makes the maps that stock Megatron does not save, by finding each master in the weights.

Masters normally round to their weight exactly. If one does not, as after a save of stale weights,
every related weight is an option for every master, and Megatron's order must confirm the result.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable

from ...runtime.disk.boxes import Box
from ...runtime.disk.layout_map import FORMAT, Run, ShardMap, bucket_keys, parse_key
from ...runtime.errors import CheckpointFixError
from ...runtime.wording import some_of
from ..reader import keys
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.facts import read_facts
from ..workers import Team
from .buckets import Bucket, buckets_of
from .matching import HEAD, WEIGHT_DTYPES, Matcher, matcher_for
from .narrowing import OrderFails, Spans, Spot, decided, narrowed, undecided
from .order import places_of
from .spans import Span, on_a_way_through, spans_of

_SHARD = ".dp_group_idx_"


class NotInferred(CheckpointFixError):
    def __init__(self, checkpoint: Checkpoint, cause: str, flaw: str = "") -> None:
        lack = flaw or f"{checkpoint.folder} has no map of its {FORMAT} buckets"
        super().__init__(
            f"{lack}. No map can be inferred either: {cause}. To get one, resume with "
            "megatron-ckpt-fix on the layout that saved it, and save again"
        )
        self.cause = cause


def infer_maps(checkpoint: Checkpoint, team: Team) -> list[ShardMap]:
    """It ignores any saved ones. No run has a group, and no tensor counts as padded."""
    return _Inference(checkpoint, team).run()


class _Inference:
    def __init__(self, checkpoint: Checkpoint, team: Team) -> None:
        self._checkpoint, self._team = checkpoint, team
        self._refusal = functools.partial(NotInferred, checkpoint)
        self._weights = [t for key, t in checkpoint.tensors.items() if not keys.is_optimizer(key)]
        self._places = places_of(self._weights)
        self._buckets = self._find_buckets()
        facts = read_facts(checkpoint, checkpoint.folder.name, team)
        dtypes = sorted(set(map(_weight_dtype, self._buckets.values())))
        self._matchers = {dtype: matcher_for(checkpoint, facts, dtype, team) for dtype in dtypes}

    def run(self) -> list[ShardMap]:
        spans = self._equal_spans()
        if not spans:
            spans = self._related_spans()
        elif undecided(spans) or self._has_doubtful_copies(spans):
            spans = self._ordered(spans, "equal")
        return self._maps(spans)

    def _find_buckets(self) -> dict[Spot, Bucket]:
        whole = {parse_key(each.masters.tensor.key): each for each in buckets_of(self._checkpoint)}
        found = {}
        for parts, key in bucket_keys(self._checkpoint.tensors).items():
            bucket = whole.get(parts._replace(state="param"))
            if not bucket:
                raise self._refusal(f"the master weights for {key} are missing or unusual")
            if bucket.masters.tensor.dtype != "float32":
                raise self._refusal(
                    f"its master weights are stored as {bucket.masters.tensor.dtype}, as with "
                    "store_param_remainders, and do not show which weights they belong to"
                )
            if self._checkpoint.tensors[key].shape != (bucket.size,):
                raise self._refusal(f"{key} is not of the size of its master weights")
            optimizer, _, shard = parts.shard.rpartition(_SHARD)
            found[Spot(optimizer, int(shard), *parts.bucket, bucket.size)] = bucket
        if found and not self._weights:
            raise self._refusal("the model's weights are not in it")
        return dict(sorted(found.items()))

    def _equal_spans(self) -> Spans | None:
        """None if some masters round to no weight."""
        spans = _joined(self._spans(is_exact=True))
        if not all(spans.values()):
            return None
        tasks = [(spot, span) for spot, each in spans.items() for span in each if span.size > HEAD]

        def equal_ones(task: tuple[Spot, Span]) -> tuple[Item, ...]:
            spot, span = task
            return self._matcher(spot).equal_among(self._buckets[spot], span.start, span.options)

        found = self._team.map("Comparing master weights", equal_ones, tasks, _bytes_read)
        equal = {(spot, *span[:2]): left for (spot, span), left in zip(tasks, found, strict=True)}
        for spot, each in spans.items():
            each[:] = (s._replace(options=equal.get((spot, *s[:2]), s.options)) for s in each)
        return spans if all((spans := _joined(spans)).values()) else None

    def _related_spans(self) -> Spans:
        found = self._spans(is_exact=False)
        if not all((spans := _joined(found)).values()):
            raise self._unmatched(self._keys_left_over(found))
        spans = self._ordered(spans, "similar")

        def is_near(task: tuple[Spot, Span]) -> bool:
            spot, span = task
            return self._matcher(spot).is_near(self._buckets[spot], span.start, span.options[0])

        tasks = list(decided(spans))
        results = self._team.map("Comparing master weights", is_near, tasks, _bytes_read)
        if far := [
            s.options[0].key for (_, s), is_so in zip(tasks, results, strict=True) if not is_so
        ]:
            raise self._unmatched(far)
        return spans

    def _spans(self, is_exact: bool) -> Spans:
        def find(spot: Spot) -> list[Span]:
            return spans_of(self._buckets[spot], self._matcher(spot), is_exact)

        found = self._team.map("Matching master weights", find, list(self._buckets))
        return dict(zip(self._buckets, found, strict=True))

    def _has_doubtful_copies(self, spans: Spans) -> bool:
        """A copy that has drifted could have matched another tensor, and no shard has two."""
        claims: dict[Item, list[tuple[Spot, Span]]] = defaultdict(list)
        for spot, span in decided(spans):
            claims[span.options[0]].append((spot, span))

        def is_doubtful(weight: Item) -> bool:
            own, count = claims[weight], min(weight.elements, HEAD)
            heads = {self._buckets[spot].masters.read(s.start, count).tobytes() for spot, s in own}
            return len(heads) > 1 or len({spot[:2] for spot, _ in own}) < len(own)

        copied = [weight for weight, own in claims.items() if len(own) > 1]
        return any(self._team.map("Comparing copies", is_doubtful, copied))

    def _ordered(self, spans: Spans, likeness: str) -> Spans:
        try:
            spans = narrowed(spans, self._places)
            if not undecided(spans):
                return spans
            reason = "Megatron's order of parameters does not decide between them"
        except OrderFails as error:
            reason = f"Megatron's order of parameters cannot be relied on, since {error}"
        if alike := {weight.key for weight in undecided(spans)}:
            cause = f"the master weights of {some_of(alike)} fit several {likeness} tensors"
        else:
            cause = "some master weights differ from their weights, or from their copies"
        raise self._refusal(f"{cause}, and {reason}")

    def _unmatched(self, names: Iterable[str]) -> NotInferred:
        return self._refusal(
            f"some master weights match no weight, probably those of {some_of(set(names))}. "
            "That happens with store_param_remainders, with weights that are stored in another "
            "order of elements, and with weights that were replaced"
        )

    def _keys_left_over(self, spans: Spans) -> set[str]:
        """The tensors that have a chunk that nothing matched, of a size that has no match."""
        matched = {weight for each in spans.values() for span in each for weight in span.options}
        sizes, buckets = set(), set()
        for spot, bucket in self._buckets.items():
            if not on_a_way_through(spans[spot], spot.size):
                starts = bucket.sure_starts.union(*(span.onward for span in spans[spot]))
                stuck = starts - {span.start for span in spans[spot]} - {bucket.size}
                ends = ((at, end) for at in stuck for end in bucket.ends_in_room_at(at))
                sizes |= {(end - at) / parts for at, end in ends for parts in (1, 2)}
                buckets.add(bucket.masters.tensor.key)
        return {w.key for w in self._places if w.elements in sizes and w not in matched} or buckets

    def _maps(self, spans: Spans) -> list[ShardMap]:
        """Of several copies, Megatron stores that of the first tensor rank and the first stage."""
        maps: dict[str, ShardMap] = {}
        seen = set()
        for spot, span in sorted(decided(spans), key=lambda each: each[0].shard):
            name, (weight,) = f"{spot.optimizer}{_SHARD}{spot.shard}", span.options
            shard = maps.setdefault(name, ShardMap(name, {}, {}, frozenset(), [], []))
            bucket, box = (spot.buffer, spot.bucket), Box(weight.offsets, weight.sizes)
            shard.buckets[bucket] = spot.size
            shard.shapes[weight.key] = self._checkpoint.tensors[weight.key].shape
            shard.runs.append(Run(bucket, span.start, weight.key, box, None, weight in seen))
            seen.add(weight)
        return [maps[name] for name in sorted(maps)]

    def _matcher(self, spot: Spot) -> Matcher:
        return self._matchers[_weight_dtype(self._buckets[spot])]


def _weight_dtype(bucket: Bucket) -> str:
    """Megatron saves FP8 weights as bf16."""
    return bucket.weight_dtype if bucket.weight_dtype in WEIGHT_DTYPES else "bfloat16"


def _joined(spans: Spans) -> Spans:
    return {spot: on_a_way_through(each, spot.size) for spot, each in spans.items()}


def _bytes_read(task: tuple[Spot, Span]) -> int:
    return 6 * task[1].size
