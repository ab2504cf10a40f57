"""Lists the classes and functions that a pickle names, without importing or calling any."""

import io
import pickle
from typing import Any

from .allowlist import GETATTR, KNOWN, NESTING, dotted_name
from .archive import Archive

OLD_FORMAT = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)  # How torch's first format starts.
UNSEEN = "(a part that cannot be inspected)"
_WITH_ENUMS = ("megatron.", "transformer_engine.", "torch.distributed.", "signal.")


class _Inert:
    """Takes whatever a pickle does to an object, and does nothing."""

    dotted = ""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def _ignore(self, *args: object, **kwargs: object) -> "_Inert":
        return self

    __call__ = __setstate__ = __setitem__ = add = append = extend = _ignore


class _Scanner(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, names: set[str]) -> None:
        super().__init__(file)
        self._names = names
        self.has_stood_in = False

    def find_class(self, module: str, name: str) -> Any:
        dotted, self.has_stood_in = dotted_name(module, name), True
        if dotted == GETATTR:
            return lambda owner, member: self._member(owner, member)
        self._names.add(dotted)
        if dotted in NESTING:
            return lambda payload: self._nested(payload)
        if dotted == "_codecs.encode":  # How torch.save spells bytes.
            return lambda text, codec: text.encode(codec) if codec == "latin1" else _Inert()
        return type("Inert", (_Inert,), {"dotted": dotted})

    def persistent_load(self, key: object) -> _Inert:
        return _Inert()

    def _member(self, owner: object, member: object) -> _Inert:
        dotted = owner.dotted if isinstance(owner, type) and issubclass(owner, _Inert) else ""
        if dotted not in KNOWN or not dotted.startswith(_WITH_ENUMS) or str(member)[:1] == "_":
            self._names.add(GETATTR)
        return _Inert()

    def _nested(self, payload: object) -> _Inert:
        if isinstance(payload, bytes) and payload.startswith(OLD_FORMAT):
            self._names.update(names_in(payload))
        else:
            self._names.add(UNSEEN)
        return _Inert()


def names_in(content: bytes) -> set[str]:
    """Takes a pickle, or what `torch.save` wrote in either of its formats."""
    file = io.BytesIO(content)
    if content.startswith(b"PK\3\4"):
        file = io.BytesIO(Archive(file, len(content)).read("data.pkl"))
    names: set[str] = set()
    for _ in range(5):  # torch's old format is five pickles, then raw data.
        scanner = _Scanner(file, names)
        try:
            scanner.load()
        except Exception:  # A real load stops here too, unless a stand-in was the cause.
            return names | {UNSEEN} if scanner.has_stood_in else names
    return names
