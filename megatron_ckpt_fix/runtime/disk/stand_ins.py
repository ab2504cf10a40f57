"""While a pickle is read, a name that must not be imported is a class that only takes notes."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeGuard

from .allowlist import dotted_name

# Is told of each value that a pickle gives to a stand-in, before the pickle can change it again.
Watcher = Callable[["StandIn", object], None]


class StandIn:
    """A subclass stands for a name, and an instance for what the pickle makes with that name."""

    dotted: ClassVar[str]
    module: ClassVar[str]
    name: ClassVar[str]
    watcher: ClassVar[Watcher | None]

    # Defaults too, since the oldest protocols make an instance without its `__new__`.
    function: Any = None  # What was called. None if it was only the class's `__new__`.
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] | None = None
    state: Any = None
    members: Any = ()  # What was appended to it.
    entries: Any = ()  # The keys and values that were set in it.

    def __new__(cls, /, *arguments: object, **keywords: object) -> "StandIn":
        self = object.__new__(cls)
        self.arguments, self.keywords = arguments, keywords or None
        self.function = self.state = None
        self.members = self.entries = ()
        if cls.watcher:
            cls.watcher(self, (arguments, keywords))
        return self

    def __init__(self, /, *arguments: object, **keywords: object) -> None:
        self.function = type(self)

    def __call__(self, *arguments: object) -> "StandIn":
        result = type(self)(*arguments)
        result.function = self
        return result

    def append(self, member: object) -> None:
        self.members = self.members or []
        self.members.append(member)
        self._tell((member,))

    add = append

    def __setitem__(self, key: object, value: object) -> None:
        self.entries = self.entries or []
        self.entries.append((key, value))
        self._tell((key, value))

    def __setstate__(self, state: object) -> None:
        self.state = state
        self._tell(state)

    def __bool__(self) -> NoReturn:  # Trusted code must not decide anything by it.
        raise TypeError(f"{type(self).dotted!a} is not trusted")

    def _tell(self, given: object) -> None:
        if watcher := type(self).watcher:
            watcher(self, given)


def stand_in_for(
    module: str, name: str, watcher: Watcher | None = None, base: type[StandIn] = StandIn
) -> type[StandIn]:
    names = {"dotted": dotted_name(module, name), "module": module, "name": name}
    return type("StandIn", (base,), {**names, "watcher": watcher, "__slots__": ()})


def stands_for_name(value: object) -> TypeGuard[type[StandIn]]:
    return type(value) is type and issubclass(value, StandIn)


def stands_for_object(value: object) -> bool:
    return issubclass(type(value), StandIn)
