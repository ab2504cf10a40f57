"""What the random streams were, each time that a resumed job seemed to begin its first step."""

from ..disk.guard_record import Record
from .announcing import Origin
from .comparison.findings import same_layout
from .random_streams import live_streams


class StreamWatch:
    """The streams belong to the process, so the models that resume together share one."""

    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin  # None if no load of streams was seen.
        self.seen: dict[str, list[str]] = {}

    def look(self) -> None:
        for name, digest in live_streams().items():
            if digest not in self.seen.setdefault(name, []):
                self.seen[name].append(digest)

    def drawn_from(self) -> set[str]:
        """Since the last look."""
        streams = live_streams().items()
        return {name for name, digest in streams if digest not in self.seen.get(name, [digest])}

    def find_beside_weights(self, record: Record | None, others: list[Origin]) -> None:
        """A load of weights may be a reference's. Not so if its streams are of the same moment."""
        at_save = record.get("unsaved_random", {}) if record else {}
        for other in others:
            held = other.record["random"] if other.record else {}
            if self.origin is None and held and all(at_save.get(s) == held[s] for s in held):
                self.origin = other

    def with_saved_streams(self, record: Record | None) -> Record | None:
        """They may be in another checkpoint than the optimizer."""
        own = self.origin.record if self.origin else None
        if not (record and own and same_layout(record, own)):
            return record
        return record | {key: own.get(key, {}) for key in ("random", "unsaved_random")}
