"""What a fix is made of. Named tuples, since `dataclasses` is slow to import.

An anchor or pattern is Python source, matched by syntax tree. In it, `...` stands for any
expression or any block, and a block that it leaves out (such as `else`) is not compared.
"""

import enum
from typing import NamedTuple

VENDORED = "ckpt_fix"  # The package in which a patched tree carries the helpers.


class State(enum.Enum):
    PENDING = "pending"
    APPLIED = "applied"
    IN_SOURCE = "in-source"
    FIXED_UPSTREAM = "fixed-upstream"
    DISABLED = "disabled"
    UNRECOGNISED = "unrecognised"
    SHADOWED = "shadowed"
    NOT_INSTALLED = "not-installed"


class Outcome(NamedTuple):
    state: State
    reason: str = ""


class Place(NamedTuple):
    module: str
    function: str  # "function" or "Class.method"

    @property
    def package(self) -> str:
        """The separately installed part of a namespace that holds the module."""
        return ".".join(self.module.split(".")[:2])

    def __str__(self) -> str:
        return f"{self.module}.{self.function}"


class Passage(NamedTuple):
    """Statements that make up a fault. If they differ, the tree may have a repair of its own."""

    place: Place
    statements: tuple[str, ...]
    only_here: tuple[str, ...] = ()  # Variables that no other statement of the function may set.


class Change(NamedTuple):
    place: Place
    anchor: str  # One statement, which must occur exactly once in the function.
    code: str
    uses: tuple[str, ...] = ()  # Helpers that the code calls, as "tier.module.name".
    inside: str = ""  # The statement whose body holds the anchor, where that is ambiguous.
    given: str = ""  # A statement that the function must hold as well, for the code to fit.
    passages: tuple[Passage, ...] = ()  # For code that would harm a tree without the fault.

    @property
    def helpers(self) -> dict[str, str]:
        """The module of each helper, by the name that the code calls it."""
        return {use.rpartition(".")[2]: use.rpartition(".")[0] for use in self.uses}


class Replace(Change):
    """The code takes the anchor's place."""


class ReplaceEvery(Replace):
    """Likewise, but the anchor may occur several times."""


class Before(Change):
    """The code goes above the anchor and its comment."""


class After(Change):
    """The code goes below the anchor."""


class Marker(NamedTuple):
    """Statements which show that a tree does not have the fault."""

    place: Place
    pattern: str
    inside: str = ""
    # It is their absence that shows it: from the function, or if that is gone, from the module.
    absent: bool = False

    @classmethod
    def lacks(cls, place: Place) -> "Marker":
        """The tree has no such function, under any name, or not even the module."""
        return cls(place, "...", absent=True)

    @classmethod
    def never_mentions(cls, module: str, word: str) -> "Marker":
        """For a feature whose name would outlive any rewording of its code."""
        return cls(Place(module, ""), word, absent=True)


class Edit(NamedTuple):
    """One alteration. Releases differ, so the first of `changes` that fits is made."""

    changes: tuple[Change, ...]
    unless: tuple[Marker, ...] = ()
    former: tuple[Change, ...] = ()  # What earlier releases of ours wrote into trees instead.

    @classmethod
    def of(cls, *changes: Change, unless: Marker | None = None) -> "Edit":
        return cls(changes, (unless,) if unless else ())


class TooOld(NamedTuple):
    """A tree that shows all these signs gets no fix at all."""

    signs: tuple[Marker, ...]
    reason: str


class Fix(NamedTuple):
    name: str
    symptom: str
    cause: str
    upstream: str
    edits: tuple[Edit, ...]
    needs: tuple[str, ...] = ()  # Without these fixes it does nothing.
    unmasks: tuple[str, ...] = ()  # Without these it turns a crash into a silent drift.
    title: str = ""  # What the fix does, as one sentence: the subject of its patch.
    shown_by: str = ""  # The selftest scenario that shows the fault, or else the name of a test.
    reports: tuple[str, ...] = ()  # Addresses of public issues and pull requests about the fault.

    @property
    def modules(self) -> set[str]:
        """The modules that it may change."""
        return {change.place.module for edit in self.edits for change in edit.changes}

    @property
    def packages(self) -> set[str]:
        """The separately installed packages that hold those modules."""
        return {edit.changes[0].place.package for edit in self.edits}

    @property
    def helpers(self) -> dict[str, str]:
        """The module of each helper that its lines call, or called in an earlier release."""
        changes = (change for edit in self.edits for change in (*edit.changes, *edit.former))
        return {name: home for change in changes for name, home in change.helpers.items()}

    @property
    def relies_on(self) -> tuple[str, ...]:
        """The fixes that it should never be used without."""
        return self.needs + self.unmasks
