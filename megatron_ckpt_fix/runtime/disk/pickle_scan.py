"""Lists the classes and functions that a pickle names, without importing or calling any."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from .allowlist import CUSTOM_RECIPE, GETATTR, KNOWN, NESTING, dotted_name
from .torch_zip import Archive

OLD_FORMAT = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)  # How torch's first format starts.
UNSEEN = "(a part that cannot be inspected)"
_WITH_ENUMS = ("megatron.", "transformer_engine.", "torch.distributed.", "signal.")

IsFactory = Callable[[str, str], bool]  # Takes a module and a name in it.


class _Inert:
    """Takes whatever a pickle does to an object, and does nothing."""

    dotted = ""
    scanner: "_Scanner"

    def __new__(cls, /, *args: object, **kwargs: object) -> "_Inert":
        cls.scanner.use([cls, args, kwargs])
        return object.__new__(cls)

    def __setstate__(self, state: object) -> None:
        if self.dotted == CUSTOM_RECIPE and type(state) is dict:
            state = {key: value for key, value in state.items() if key != "qfactory"}
        self.scanner.use(state)

    def _ignore(self, /, *args: object, **kwargs: object) -> "_Inert":
        self.scanner.use([args, kwargs])
        return self

    __call__ = __setitem__ = add = append = extend = _ignore


class _Scanner(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, names: set[str], is_factory: IsFactory | None) -> None:
        super().__init__(file)
        self._names, self._is_factory = names, is_factory
        self._factories: set[str] = set()  # These are listed only once they are used.
        self.has_stood_in = False

    def find_class(self, module: str, name: str) -> Any:
        dotted, self.has_stood_in = dotted_name(module, name), True
        if dotted == GETATTR:
            return lambda owner, member: self._member(owner, member)
        if self._is_factory and self._is_factory(module, name):
            self._factories.add(dotted)
        else:
            self._names.add(dotted)
        if dotted in NESTING:
            return lambda payload: self._nested(payload)
        if dotted == "_codecs.encode":  # How torch.save spells bytes.
            return lambda text, codec: text.encode(codec) if codec == "latin1" else self._nameless()
        return self._class(dotted)

    def persistent_load(self, key: object) -> _Inert:
        self.use(key)
        return self._nameless()

    def use(self, value: object) -> None:
        """Lists the factories in `value`, which is going somewhere else than into a recipe."""
        pending, seen = [value], set()
        while self._factories and pending:
            each = pending.pop()
            if isinstance(each, type) and issubclass(each, _Inert):
                self._names.update(self._factories & {each.dotted})
            elif isinstance(each, dict | list | tuple | set | frozenset) and id(each) not in seen:
                seen.add(id(each))
                pending += [*each, *each.values()] if isinstance(each, dict) else each

    def _class(self, dotted: str) -> type[_Inert]:
        return type("Inert", (_Inert,), {"dotted": dotted, "scanner": self})

    @functools.cached_property
    def _nameless(self) -> type[_Inert]:
        return self._class("")

    def _member(self, owner: object, member: object) -> _Inert:
        dotted = owner.dotted if isinstance(owner, type) and issubclass(owner, _Inert) else ""
        if dotted not in KNOWN or not dotted.startswith(_WITH_ENUMS) or str(member)[:1] == "_":
            self._names.add(GETATTR)
        return self._nameless()

    def _nested(self, payload: object) -> _Inert:
        if isinstance(payload, bytes) and payload.startswith(OLD_FORMAT):
            self._names.update(names_in(payload))
        else:
            self._names.add(UNSEEN)
        return self._nameless()


def names_in(content: bytes, is_factory: IsFactory | None = None) -> set[str]:
    """Takes a pickle, or what `torch.save` wrote in either of its formats.

    It leaves out a function that `is_factory` accepts, if that is only stored in a `CustomRecipe`.
    """
    file = io.BytesIO(content)
    if content.startswith(b"PK\3\4"):
        file = io.BytesIO(Archive(file, len(content)).read("data.pkl"))
    names: set[str] = set()
    for _ in range(5):  # torch's old format is five pickles, then raw data.
        scanner = _Scanner(file, names, is_factory)
        try:
            scanner.use(scanner.load())
        except Exception:  # A real load stops here too, unless a stand-in was the cause.
            return names | {UNSEEN} if scanner.has_stood_in else names
    return names
