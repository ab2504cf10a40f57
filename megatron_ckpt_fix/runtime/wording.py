"""Phrases that many messages need."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some_of(names: Iterable[object], shown: int = 5, in_order: bool = False) -> str:
    """The first few, and how many more there are. They are sorted unless they are `in_order`."""
    distinct = list(dict.fromkeys(map(str, names)))
    if not in_order:
        distinct.sort()
    text = ", ".join(distinct[:shown])
    return f"{text} and {len(distinct) - shown:,} more" if len(distinct) > shown else text
