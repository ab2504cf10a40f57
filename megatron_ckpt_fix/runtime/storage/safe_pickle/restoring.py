"""Once a pickle is read, replaces its stand-ins: by rebuilt objects, or else by placeholders.

Only now, so that a pickle never has a rebuilt object to call, or to hand to a trusted function.
"""

import collections
import enum
import gc
import re
import types
from collections.abc import Iterable
from typing import Any

import numpy

from ...disk.stand_ins import StandIn, stands_for_name, stands_for_object
from . import rebuilding
from .imported import find
from .placeholders import Placeholder, for_name

_SETTINGS = re.compile(r"(.*_)?(args|arguments|cfg|configs?|hparams|hyper_parameters)")
_ATOMS = (str, int, float, bytes, type(None))
_BY_NAME = (type, enum.Enum, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class Restorer:
    def __init__(self) -> None:
        self.replaced: set[str] = set()  # The names that got a placeholder.
        self.refused: set[str] = set()  # Those that would need one where none may be.
        self._in_settings = False
        self._done: dict[int, tuple[Any, Any]] = {}  # Holds both objects, so no id is used again.
        self._met: set[int] = set()

    def restore(self, root: Any, stand_ins: Iterable[Any], placeholders: bool) -> Any:
        """Placeholders go only under those keys of the outermost dict that name settings."""
        common = root[0] if type(root) is list and len(root) == 1 else root
        if placeholders and isinstance(common, dict):
            # The rest comes first, so that an object which is in both counts as training state.
            for key, value in sorted(common.items(), key=lambda item: _is_settings(item[0])):
                self._in_settings = _is_settings(key)
                self._restored(value)
            self._in_settings = False
        root = self._restored(root)
        # Trusted code has made something of these, which would not be what was saved.
        self.refused |= {each.dotted for each in stand_ins if id(each) not in self._met}
        return root

    def _restored(self, value: Any) -> Any:
        if issubclass(type(value), _ATOMS):
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        if stands_for_name(value):
            self._met.add(id(value))
            member = find(value.module, value.name)
            is_member = rebuilding.is_enum(type(member))
            return self._note(value, member if is_member else self._placeholder(value))
        if stands_for_object(value):
            self._met.update((id(value), id(type(value))))
            rebuilt = self._rebuilt(value)
            return self._note(value, self._placeholder(value) if rebuilt is None else rebuilt)
        if issubclass(type(value), _BY_NAME):
            return value
        if isinstance(value, tuple | frozenset):
            return self._note(value, self._immutable(value))
        self._fill(self._note(value, value))
        return value

    def _note(self, old: Any, new: Any) -> Any:
        self._done.setdefault(id(new), (new, new))
        return self._done.setdefault(id(old), (old, new))[1]

    def _rebuilt(self, saved: StandIn) -> Any:
        """None if that takes the class's own code."""
        cls, arguments = find(saved.module, saved.name), saved.arguments
        if saved.keywords or saved.members or saved.entries:
            return None
        if saved.function is type(saved) and rebuilding.is_enum(cls) and len(arguments) == 1:
            return rebuilding.enum_member(cls, self._restored(arguments[0]))
        if saved.function is not None:
            return None
        if saved.state is None and rebuilding.is_named_tuple(cls, len(arguments)):
            return tuple.__new__(cls, [self._restored(each) for each in arguments])
        attributes = rebuilding.dataclass_attributes(cls, saved.state, not self._in_settings)
        if arguments or attributes is None or (new := rebuilding.empty_instance(cls)) is None:
            return None
        self._note(saved, new)  # An attribute may lead back to it.
        for name, value in attributes.items():
            rebuilding.set_attribute(new, name, self._restored(value))
        return new

    def _placeholder(self, saved: Any) -> Placeholder:
        (self.replaced if self._in_settings else self.refused).add(saved.dotted)
        if stands_for_name(saved):
            return for_name(saved.dotted, saved.module, saved.name)
        parts: list[Any] = []
        placeholder = Placeholder(saved.dotted, parts)
        self._note(saved, placeholder)
        if saved.function is None:
            function = for_name(saved.dotted, "copyreg", "__newobj_ex__")
            arguments = type(saved), saved.arguments, saved.keywords or {}
        else:
            function, arguments = self._restored(saved.function), saved.arguments
        parts.append(function)
        parts += map(self._restored, (arguments, saved.state, saved.members, saved.entries))
        return placeholder

    def _key(self, saved: Any) -> Any:
        """A dict or a set would run the `__hash__` of a rebuilt class that has its own."""
        key = self._restored(saved)
        if key is saved or type(key) is Placeholder or rebuilding.compares_plainly(key):
            return key
        if isinstance(saved, tuple):
            return tuple.__new__(type(saved), [self._key(each) for each in saved])
        return key if isinstance(saved, frozenset) else self._placeholder(saved)

    def _immutable(self, value: Any) -> Any:
        base: Any = tuple if isinstance(value, tuple) else frozenset
        members = [(self._restored if base is tuple else self._key)(each) for each in value]
        return base.__new__(type(value), members) if _differ(members, value) else value

    def _fill(self, value: Any) -> None:
        """In place, for a container or an object of a trusted class."""
        if isinstance(value, dict):
            keys = [self._key(key) for key in value]
            values = [self._restored(each) for each in value.values()]
            if _may_hash_anew(value) or _differ(values, value.values()):
                value.clear()
                for key, each in zip(keys, values, strict=True):
                    value[key] = each
            if isinstance(value, collections.defaultdict):
                value.default_factory = self._restored(value.default_factory)
        elif isinstance(value, set) and _may_hash_anew(value):
            members = [self._key(each) for each in value]
            value.clear()
            value.update(members)
        elif isinstance(value, list | collections.deque):
            members = [self._restored(each) for each in value]
            if _differ(members, value):
                value.clear()
                value.extend(members)
        elif isinstance(value, numpy.ndarray) and value.dtype == object:
            for place, each in numpy.ndenumerate(value):
                value[place] = self._restored(each)
        self._restored(getattr(value, "__dict__", None))
        for held in gc.get_referents(value):  # Whatever is left cannot be exchanged.
            if self._restored(held) is not held:
                raise TypeError(f"a {type(value).__name__} holds an object of an unknown class")


def _is_settings(key: object) -> bool:
    return type(key) is str and bool(_SETTINGS.fullmatch(key))


def _differ(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return any(one is not other for one, other in zip(new, old, strict=True))


def _may_hash_anew(keys: Iterable[Any]) -> bool:
    return not all(isinstance(key, _ATOMS) for key in keys)
