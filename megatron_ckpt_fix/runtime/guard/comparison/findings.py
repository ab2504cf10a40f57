"""What is compared with what, and what has come of it so far."""

import functools
from typing import NamedTuple

from ...disk.guard_record import Record
from ...wording import some_of

some = functools.partial(some_of, shown=2, in_order=True)  # The verdict must stay one line.


class Intent(NamedTuple):
    """What the job asked the load for. The rest may differ without an alarm."""

    optimizer: bool
    scheduler: bool
    random: bool
    overrides: bool  # The scheduler keeps this job's settings.
    new_weights: bool = True  # They are not those that the model had before the load.
    # A further load followed, which the guard could not watch.
    optimizer_replaced: bool = False
    weights_replaced: bool = False


class Findings:
    def __init__(self) -> None:
        self.other_weights: list[str] = []  # Problems that another load of weights may explain.
        self.problems: list[str] = []
        self.equal: list[str] = []
        self.changed: list[str] = []
        self.left_out: list[str] = []


class Pair(NamedTuple):
    saved: Record
    live: Record
    intent: Intent

    @property
    def same_setup(self) -> bool:
        return bool(self.saved["setup"] == self.live["setup"])

    @property
    def same_layout(self) -> bool:
        return same_layout(self.saved, self.live)


def same_layout(one: Record, other: Record) -> bool:
    return all(one[key] == other[key] for key in ("ranks", "layout"))
