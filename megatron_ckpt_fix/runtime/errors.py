"""The errors that the checkpoint fixes raise. Each can also be of the type that stock raises."""

import errno
import functools
import reprlib
import sys
from typing import Any

_MEGATRON = "megatron.core.dist_checkpointing.core"
# What callers catch around a save or a load, beside the kinds of OSError.
_CAUGHT = {
    f"{_MEGATRON}.CheckpointingException",
    "torch.distributed.checkpoint.api.CheckpointException",
    "json.decoder.JSONDecodeError",
    "_pickle.UnpicklingError",
    "builtins.AssertionError",
    "builtins.AttributeError",
    "builtins.EOFError",
    "builtins.ImportError",
    "builtins.IndexError",
    "builtins.KeyError",
    "builtins.ModuleNotFoundError",
    "builtins.NotImplementedError",
    "builtins.TypeError",
    "builtins.ValueError",
}
# What their handlers read.
_DETAILS = "errno", "strerror", "filename", "msg", "doc", "pos", "lineno", "colno", "_failures"


class _Base(RuntimeError):
    """The import may add a patched tree's class as a base, which needs one that is not built in."""


class CheckpointFixError(_Base):
    """Says what happened, where, and what to do."""


class Damaged(CheckpointFixError):
    """A file of a checkpoint is missing, or is not what was saved."""


class PerhapsNewer(Damaged):
    """A file that is either damaged, or from a newer release."""


def is_proven_damage(error: BaseException) -> bool:
    """Not so if the file may well be whole, as after a read error."""
    is_read_error = getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EISDIR)
    return isinstance(error, Damaged) and not (is_read_error or isinstance(error, PerhapsNewer))


def typed_like(error: CheckpointFixError, *models: object) -> CheckpointFixError:
    """A copy that stock's callers catch where they catch the models: errors, or their classes."""
    classes = (model if isinstance(model, type) else type(model) for model in models)
    kinds = dict.fromkeys(kind for each in classes for kind in each.__mro__ if _is_caught(kind))
    copy = _build(getattr(error, "_ours", type(error)), tuple(kinds), str(error))
    vars(copy).update(vars(error))
    for model in (each for each in models if not isinstance(each, type)):
        for name, value in _details(model).items():
            setattr(copy, name, value)
    return copy


def require_version(
    found: object,
    known: int,
    what: object,
    kind: type[Exception] = CheckpointFixError,
    advice: str = "",
) -> None:
    """Refuses a stored format of another version than the one that this release reads."""
    if found != known:
        raise kind(
            f"{what} is damaged, or from a newer megatron-ckpt-fix (its format version is "
            f"{reprlib.repr(found)}, not {known}). If a newer release wrote it, upgrade{advice}"
        )


def megatrons_error() -> type | None:
    """Without Megatron, nobody is there to catch it."""
    return getattr(sys.modules.get(_MEGATRON), "CheckpointingException", None)


def way_to_stock(fix: str) -> str:
    """A sentence for the refusals of that fix."""
    return (
        f"For stock behaviour, set MEGATRON_CKPT_FIX_DISABLE={fix}; if Megatron's source is "
        "patched, also run `megatron-ckpt-fix patch TREE --reverse`"
    )


def _is_caught(kind: type) -> bool:
    is_of_system = issubclass(kind, OSError) and kind.__module__ == "builtins"
    return is_of_system or f"{kind.__module__}.{kind.__name__}" in _CAUGHT


def _details(error: object) -> dict[str, Any]:
    return {name: value for name in _DETAILS if (value := getattr(error, name, None)) is not None}


def _build(ours: type, kinds: tuple[type, ...], message: str) -> CheckpointFixError:
    error: CheckpointFixError = _combined(ours, kinds)(message)
    return error


@functools.cache
def _combined(ours: type, kinds: tuple[type, ...]) -> type:
    inherited = {*ours.__mro__, *(base for kind in kinds for base in kind.__mro__[1:])}
    if not (bases := [kind for kind in kinds if kind not in inherited]):
        return ours

    def reduce(error: BaseException) -> tuple[Any, ...]:  # Pickle cannot find this class by name.
        return _build, (ours, kinds, str(error)), vars(error) | _details(error)

    members = {"__module__": ours.__module__, "__reduce__": reduce, "_ours": ours}
    plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    return type(ours.__name__, (ours, *bases), members | plain)
