"""Sets keys in a pickle's dicts without building its objects, which would need torch.

The assignments go at the pickle's end, where it still has each dict in its memo. The room for them
comes from the memo's entries that nothing reads.
"""

import pickle
import pickletools
import struct
from typing import Any

from .limits import in_proportion_to
from .reader.leaves import KeyPath, label_of
from .reader.pickles import memo_of

_PROTOCOL = 2  # That of `torch.save`, and the only one that its weights-only load reads in full.


def with_values(content: bytes, changes: dict[KeyPath, Any], where: str) -> bytes | None:
    """Takes numbers and empty dicts as values. None if a path does not lead into a plain dict."""
    with in_proportion_to(len(content), where):
        root, memo = memo_of(content)
        numbers = {id(value): number for number, value in memo.items()}
        names = {value: number for number, value in memo.items() if type(value) is str}
        *_, (_, _, stop) = pickletools.genops(content)
        amended = content[:stop]
        for (*path, key), value in changes.items():
            holder = _at(root, path)
            if type(holder) is not dict or not {id(holder), id(root)} <= numbers.keys():
                return None
            name = _recalled(names[key]) if key in names else _spelt(key)
            amended += _recalled(numbers[id(holder)]) + name + _spelt(value) + pickle.SETITEM
        # A load returns the top of its stack. torch's weights-only load has no POP to clear it.
        return pickletools.optimize(amended + _recalled(numbers[id(root)]) + pickle.STOP)


def _at(node: Any, path: list[str]) -> Any:
    for label in path:
        if not isinstance(node, dict | list):
            return None
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        node = next((child for key, child in pairs if label_of(key) == label), None)
    return node


def _recalled(number: int) -> bytes:
    return pickle.LONG_BINGET + struct.pack("<I", number)


def _spelt(value: object) -> bytes:
    """Without the protocol's mark, the end, and entries in the memo."""
    return pickletools.optimize(pickle.dumps(value, _PROTOCOL))[2:-1]
