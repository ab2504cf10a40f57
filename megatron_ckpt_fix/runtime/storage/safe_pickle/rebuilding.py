"""Makes enums, dataclasses and named tuples from their fields, without running their code."""

import dataclasses
import enum
import inspect
import types
from typing import Any

from .imported import bases, is_class, lookup, owner

_ACCESS = ("__getattribute__", "__getattr__")
_COMPARISON = ("__eq__", "__hash__", *_ACCESS)


def is_enum(cls: Any) -> bool:
    return is_class(cls) and any(base is enum.Enum for base in bases(cls))


def enum_member(cls: Any, value: Any) -> Any:
    """None if it has no member of that value."""
    if not compares_plainly(value):
        return None
    for member in lookup(cls, "_member_map_").values():
        own = object.__getattribute__(member, "_value_")
        if compares_plainly(own) and own == value:
            return member
    is_flag = type(cls) is enum.EnumMeta and issubclass(cls, enum.Flag) and type(value) is int
    hooks = (*_COMPARISON, "__setattr__", "_iter_member_", "_numeric_repr_")
    if not (is_flag and lookup(cls, "_member_type_") in (object, int) and _is_standard(cls, hooks)):
        return None
    try:  # Several flags at once. This is the standard library's method, whatever the class has.
        member = lookup(enum.Flag, "_missing_").__func__(cls, value)
    except ValueError:
        return None
    return member if type(member) is cls else None


def is_named_tuple(cls: Any, length: int) -> bool:
    if not (is_class(cls) and any(base is tuple for base in bases(cls))):
        return False
    fields = lookup(cls, "_fields")
    is_plain = owner(cls, "__new__") is owner(cls, "_fields") and not owner(cls, "__del__")
    return is_plain and type(fields) is tuple and len(fields) == length


def dataclass_attributes(cls: Any, state: Any, exactly: bool) -> dict[str, Any] | None:
    """What a pickle's `state` gives an instance. None if it cannot be made without its code.

    With `exactly`, it is None too if a hook of the class might have made something else of it.
    """
    if not (is_class(cls) and owner(cls, "__dataclass_fields__")) or owner(cls, "__del__"):
        return None
    fields = _fields(cls)
    if type(state) is list and len(state) == len(fields) and _is_standard(cls, ("__setstate__",)):
        state = dict(zip(fields, state, strict=True))  # Frozen, with slots.
    parts = state if type(state) is tuple and len(state) == 2 else (state,)  # With slots.
    if not all(part is None or type(part) is dict for part in parts):
        return None
    attributes = {name: value for part in parts for name, value in (part or {}).items()}
    has_dict = type(lookup(cls, "__dict__")) is types.GetSetDescriptorType
    if not all(type(name) is str and (has_dict or _is_slot(cls, name)) for name in attributes):
        return None
    if _is_standard(cls, ("__new__", "__setstate__")):
        return attributes
    return attributes if not exactly and attributes.keys() >= set(fields) else None


def empty_instance(cls: Any) -> Any:
    """None if the class is abstract, or stands on a built-in type."""
    try:
        return object.__new__(cls)
    except TypeError:
        return None


def set_attribute(instance: object, name: str, value: object) -> None:
    if _is_slot(type(instance), name):
        lookup(type(instance), name).__set__(instance, value)
    else:
        object.__getattribute__(instance, "__dict__")[name] = value


def compares_plainly(value: Any) -> bool:
    """Whether `hash` and `==` run only code of Python's own."""
    cls = type(value)
    if not _is_standard(cls, _COMPARISON):
        return False
    if issubclass(cls, dict):
        return all(map(compares_plainly, dict.items(value)))
    for container in (tuple, list, set, frozenset):
        if issubclass(cls, container):
            return all(map(compares_plainly, container.__iter__(value)))
    if owner(cls, "__dataclass_fields__") and owner(cls, "__eq__") is not object:
        return all(
            (_is_slot(cls, name) or not owner(type(lookup(cls, name)), "__get__"))
            and compares_plainly(getattr(value, name))
            for name in _fields(cls)
        )
    return True


def _fields(cls: type) -> list[str]:
    declared: Any = types.SimpleNamespace(__dataclass_fields__=lookup(cls, "__dataclass_fields__"))
    return [field.name for field in dataclasses.fields(declared)]


def _is_slot(cls: type, name: str) -> bool:
    slot = lookup(cls, name)
    return type(slot) is types.MemberDescriptorType and slot.__name__ == name


def _is_standard(cls: type, names: tuple[str, ...]) -> bool:
    """Whether each of these methods is absent, built in, or from `enum` or `dataclasses`."""
    return all(_is_standard_method(lookup(cls, name)) for name in names)


def _is_standard_method(method: Any) -> bool:
    if type(method) in (classmethod, staticmethod, types.MethodType):
        method = method.__func__
    if type(method) is not types.FunctionType:
        return type(method) in (type(None), types.WrapperDescriptorType, types.BuiltinFunctionType)
    code = method.__code__
    is_generated = code.co_filename == "<string>" and bool(code.co_flags & inspect.CO_NESTED)
    return is_generated or method.__globals__.get("__name__") in ("enum", "dataclasses")
