"""The `MEGATRON_CKPT_FIX_*` environment variables."""

import functools
import os
from collections.abc import Collection, Mapping

from . import kinds
from .errors import CheckpointFixError

DISABLE = "MEGATRON_CKPT_FIX_DISABLE"
STRICT = "MEGATRON_CKPT_FIX_STRICT"
ALLOW = "MEGATRON_CKPT_FIX_ALLOW"
ALLOW_MISSING = "MEGATRON_CKPT_FIX_ALLOW_MISSING"
TRACE = "MEGATRON_CKPT_FIX_TRACE"
REPORT = "MEGATRON_CKPT_FIX_REPORT"
RECOVER = "MEGATRON_CKPT_FIX_RECOVER"

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def strict(kind: str) -> bool:
    return kind in strict_kinds()


def strict_kinds() -> set[str]:
    """The kinds of warning that are errors."""
    names = [name.strip().lower() for name in os.environ.get(STRICT, "").split(",")]
    names = [name for name in names if name]
    if len(names) == 1 and names[0] in _OFF:
        return set()
    listed = ",".join(name for name in names if name not in _ON)
    try:
        chosen = choose(listed, kinds.ALL, STRICT)
    except CheckpointFixError as error:
        raise CheckpointFixError(f"{error} To turn it on or off, use 1 or 0.") from None
    return chosen | (set(kinds.ALL) - {kinds.UNVERIFIED} if set(names) & set(_ON) else set())


def recovers() -> bool:
    value = os.environ.get(RECOVER, "").strip()
    if value and value.lower() not in _ON + _OFF:
        raise CheckpointFixError(f"{RECOVER}={value!r} is neither on nor off: use 1 or 0")
    return value.lower() in _ON


def report_file() -> str | None:
    """The absolute path of the report, if one is wanted."""
    if not (value := os.environ.get(REPORT, "").strip()) or value.lower() in _OFF:
        return None
    return _checked_report_file(value)


@functools.cache  # So that the file stays the same if the job changes its working folder.
def _checked_report_file(value: str) -> str:
    path = os.path.abspath(os.path.expanduser(value))
    if value.lower() in _ON or "://" in value or value.endswith("/") or os.path.isdir(path):
        raise CheckpointFixError(
            f"{REPORT}={value!r} is not the path of a file, such as /logs/checkpoints.jsonl"
        )
    return path


def missing_allowed() -> list[str]:
    """The shell patterns of the keys that a load may lack."""
    value = os.environ.get(ALLOW_MISSING, "").strip()
    patterns = [pattern.strip() for pattern in value.split(",") if pattern.strip()]
    if value.lower() in _ON or any(len(pattern.split()) > 1 for pattern in patterns):
        raise CheckpointFixError(
            f"{ALLOW_MISSING}={value!r} is not a list of key patterns, separated by commas, such "
            "as value_head.*,output_layer.bias"
        )
    return [] if value.lower() in _OFF else patterns


def allowed() -> set[str]:
    names = {name.strip() for name in os.environ.get(ALLOW, "").split(",")} - {""}
    return {_dotted(name, ALLOW) for name in names}


def allow_globals(*classes_or_names: object) -> None:
    """Trust these classes or functions, or their exact dotted names, when a checkpoint is loaded.

    They are added to `MEGATRON_CKPT_FIX_ALLOW`, so child processes and patched trees see them too.
    """
    names = {_dotted(_name_of(each), "allow_globals") for each in classes_or_names}
    os.environ[ALLOW] = ",".join(sorted(allowed() | names))


def _name_of(item: object) -> str:
    if isinstance(item, str):
        return item.strip()
    if not hasattr(item, "__qualname__"):
        raise CheckpointFixError(f"allow_globals: {item!r} is not a class, a function or a name")
    return f"{item.__module__}.{item.__qualname__}"


def _dotted(name: str, where: str) -> str:
    if "." not in name or not all(part.isidentifier() for part in name.split(".")):
        raise CheckpointFixError(
            f"{where}: {name!r} is not an exact dotted name, such as my_package.config.Settings"
        )
    return name


def disabled(tiers: Mapping[str, Collection[str]]) -> set[str]:
    return choose_fixes(os.environ.get(DISABLE, ""), tiers, DISABLE)


def choose_fixes(text: str, tiers: Mapping[str, Collection[str]], where: str) -> set[str]:
    """As `choose`. The name of a tier stands for all of its fixes."""
    known = dict.fromkeys([*tiers, *(fix for fixes in tiers.values() for fix in fixes)])
    return {fix for name in choose(text, known, where) for fix in tiers.get(name, [name])}


def choose(text: str, known: Collection[str], where: str) -> set[str]:
    """The names in a comma-separated list that a person typed; `all` means every known one."""
    names = {"".join(name.split()).lower() for name in text.split(",")} - {""}
    if unknown := sorted(names - {"all", *known}):
        import difflib

        close = difflib.get_close_matches(unknown[0], known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from all, {', '.join(known)}."
        if any(len(name.split()) > 1 for name in text.split(",")):
            hint += " Separate several names with commas."
        raise CheckpointFixError(f"{where}: unknown name {', '.join(map(repr, unknown))}. {hint}")
    return set(known) if "all" in names else names
