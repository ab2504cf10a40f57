"""Each rank's random streams."""

from ...components import RNG
from .findings import Findings, Pair, some

_OFTEN_UNSAVED = {"python", "numpy"}
_Streams = dict[str, list[list[str]]]  # By stream and rank: the digests that were seen.


def compare_streams(pair: Pair, drawn: set[str], found: Findings) -> None:
    """`drawn` names the streams that the first step drew from."""
    saved, live = pair.saved["random"], pair.live["random"]
    unsaved = pair.saved.get("unsaved_random", {}) if pair.same_layout else {}
    saved = saved or _restored_from_elsewhere(unsaved, live)
    if not (saved and pair.same_layout):
        found.left_out.append(f"{RNG} ({'another layout' if saved else 'not saved'})")
        return
    differing = _differing(saved, live)
    if differing and not (pair.intent.random and pair.intent.optimizer):
        found.left_out.append(f"{RNG} (not loaded)")
        return
    if not live:
        found.left_out.append(f"{RNG} (the start of the first step was not seen)")
        return
    if differing:
        numbers = [str(rank) for rank in sorted(set().union(*differing.values()))]
        found.problems.append(
            f"{RNG} differs ({', '.join(differing)} on rank {some(numbers)}): it was not "
            "restored, or was drawn from before the first step began"
        )
    if pair.intent.random and (lost := [s for s in _differing(unsaved, live) if s in drawn]):
        found.problems.append(
            f"{RNG} differs ({', '.join(lost)}): the steps draw from it, but the checkpoint holds "
            "only the job's other streams"
        )
    if ahead := [stream for stream in pair.saved.get("drawn", ()) if stream in drawn]:
        found.problems.append(
            f"{RNG} differs ({', '.join(ahead)}): it was saved in the middle of a step, which had "
            "already drawn from it"
        )
    found.equal.append(RNG)
    if partly := [stream for stream, digests in saved.items() if not all(digests)]:
        found.left_out.append(f"{RNG} of {' and '.join(partly)} on some ranks (not saved)")
    if others := [stream for stream in live if stream not in saved]:
        found.left_out.append(f"{RNG} of {' and '.join(others)} (not saved)")


def _restored_from_elsewhere(at_save: _Streams, live: _Streams) -> _Streams:
    """A job may keep its streams in files of its own. That shows only in their being equal."""
    differing = _differing(at_save, live).keys()
    if differing - _OFTEN_UNSAVED:
        return {}
    return {stream: digests for stream, digests in at_save.items() if stream not in differing}


def _differing(saved: _Streams, live: _Streams) -> dict[str, list[int]]:
    """The ranks, for each stream that has any."""
    found = {}
    for stream, digests in saved.items():
        pairs = enumerate(zip(digests, live.get(stream, [[]] * len(digests)), strict=True))
        if ranks := [rank for rank, (before, now) in pairs if not set(before) <= set(now)]:
            found[stream] = ranks
    return found
