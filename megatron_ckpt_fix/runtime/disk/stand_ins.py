"""While a pickle is read, a name that is not trusted is a class that only takes notes."""

import functools
from typing import Any, ClassVar, NoReturn


class StandIn:
    """A subclass stands for a name, and an instance for what the pickle makes with that name."""

    dotted: ClassVar[str]
    module: ClassVar[str]
    name: ClassVar[str]
    made: ClassVar[list[Any]]  # The stand-ins of the whole pickle.

    function: Any = None  # What was called. None if it was only the class's `__new__`.
    arguments: tuple[Any, ...] = ()
    keywords: Any = None
    state: Any = None

    def __new__(cls, /, *arguments: object, **keywords: object) -> "StandIn":
        self = object.__new__(cls)
        self.arguments, self.keywords = arguments, keywords
        cls.made.append(self)
        return self

    def __init__(self, /, *arguments: object, **keywords: object) -> None:
        self.function = type(self)

    def __call__(self, *arguments: object) -> "StandIn":
        result = type(self)(*arguments)
        result.function = self
        return result

    @functools.cached_property
    def members(self) -> list[Any]:
        return []

    @functools.cached_property
    def entries(self) -> list[tuple[Any, Any]]:
        return []

    def append(self, member: object) -> None:
        self.members.append(member)

    def __setitem__(self, key: object, value: object) -> None:
        self.entries.append((key, value))

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __bool__(self) -> NoReturn:  # Lest trusted code decide something by it.
        raise TypeError(f"{self.dotted!a} is not trusted")


def stands_for_name(value: object) -> bool:
    return type(value) is type and issubclass(value, StandIn)


def stands_for_object(value: object) -> bool:
    return issubclass(type(value), StandIn)
