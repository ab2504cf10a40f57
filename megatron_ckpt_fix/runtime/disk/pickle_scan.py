"""Lists the classes and functions that a pickle names, without importing or calling any."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from ..trees import reachable
from .allowlist import CUSTOM_RECIPE, GETATTR, KNOWN, NESTING, dotted_name
from .stand_ins import StandIn, stand_in_for, stands_for_name
from .torch_zip import NESTED_START, whole_archive

UNSEEN = "(a part that cannot be inspected)"
_WITH_ENUMS = ("megatron.", "transformer_engine.", "torch.distributed.", "signal.")

IsFactory = Callable[[str, str], bool]  # Takes a module and a name in it.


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
        return stand_in_for(module, name, self._note_use)

    def persistent_load(self, key: object) -> StandIn:
        self.use(key)
        return self._nameless()

    def use(self, value: object) -> None:
        """Lists the factories in `value`, which is going somewhere else than into a recipe."""
        if self._factories:
            found = reachable(value, (dict, list, tuple, set, frozenset))
            self._names.update(self._factories & {n.dotted for n in found if stands_for_name(n)})

    def _note_use(self, stand_in: StandIn, given: object) -> None:
        if stand_in.dotted == CUSTOM_RECIPE and type(given) is dict:
            given = {key: value for key, value in given.items() if key != "qfactory"}
        self.use([type(stand_in), given])

    @functools.cached_property
    def _nameless(self) -> type[StandIn]:
        return stand_in_for("", "", self._note_use)

    def _member(self, owner: object, member: object) -> StandIn:
        dotted = owner.dotted if stands_for_name(owner) else ""
        if dotted not in KNOWN or not dotted.startswith(_WITH_ENUMS) or str(member)[:1] == "_":
            self._names.add(GETATTR)
        return self._nameless()

    def _nested(self, payload: object) -> StandIn:
        if isinstance(payload, bytes) and payload.startswith(NESTED_START):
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
        file = io.BytesIO(whole_archive(file).read("data.pkl"))
    names: set[str] = set()
    for _ in range(5):  # torch's old format is five pickles, then raw data.
        scanner = _Scanner(file, names, is_factory)
        try:
            scanner.use(scanner.load())
        except Exception:  # A real load stops here too, unless a stand-in was the cause.
            return names | {UNSEEN} if scanner.has_stood_in else names
    return names
