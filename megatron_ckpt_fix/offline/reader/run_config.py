"""`run_config.yaml`, which Megatron-Bridge and Megatron-LM put into a checkpoint."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from ...runtime.errors import Damaged
from .. import limits

# Both write their keys in alphabetical order, so `_target_` comes first. By the class that it
# names, the last section that every release has.
_LAST_SECTIONS = {
    "megatron.bridge.training.config.ConfigContainer": "train",
    "megatron.training.config.container.PretrainConfigContainer": "validation",
}
_LATE_KEYS = {"train": "train_iters", "validation": "skip_train"}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Makes only plain data, and None of a value with an unknown tag."""


_Loader.add_constructor(None, lambda loader, node: None)


def read_settings(path: Path) -> dict[str, Any]:
    """The plain values and dtypes of the sections that matter to us. Only for a worker."""
    if not path.is_file():
        raise Damaged(f"{path} is not a file")
    limits.check_file_size(path, limits.TEXT_BYTES)
    with limits.in_proportion_to(path.stat().st_size, path):  # Merged aliases can multiply.
        text, config = _load(path)
    if not isinstance(config, dict):
        raise Damaged(f"{path} {'holds no settings' if text.strip() else 'is empty'}")
    if reason := _sign_of_a_cut(text, config):
        raise Damaged(f"{path} is cut short: {reason}")
    model = _section(config, "model")
    sections = _section(config, "ddp"), model, _section(model, "transformer")
    settings = {}
    for section in (*sections, _section(config, "optimizer")):
        for name, value in section.items():
            if isinstance(value, dict) and _target(value).startswith("torch."):
                value = _target(value)
            elif isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value):  # In quotes.
                value = int(value)
            if isinstance(name, str) and isinstance(value, str | int | float | None):
                settings[name] = value
    return settings


def _load(path: Path) -> tuple[str, Any]:
    content = path.read_bytes()
    try:
        text = content.decode("utf-8")
        return text, _parse(text)
    except RecursionError:
        raise limits.PastLimit(
            f"{path} is nested deeper than the limit of {limits.DEPTH}"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Damaged(f"{path} is damaged{line} ({error.problem})") from None
    except UnicodeDecodeError:
        raise Damaged(f"{path} is damaged, or was not stored as UTF-8") from None
    # PyYAML gives Python's own errors for values such as a date that does not exist.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise Damaged(f"{path} is damaged ({' '.join(str(error).split())[:200]})") from None


@functools.lru_cache(maxsize=1)  # A job's checkpoints have the same one, and `list` reads them all.
def _parse(text: str) -> Any:
    depth = 0
    for event in yaml.parse(text, _Loader):  # The loader would overflow the stack.
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.DEPTH:
            raise RecursionError
    return yaml.load(text, _Loader)


def _sign_of_a_cut(text: str, config: dict[Any, Any]) -> str:
    """Most of a YAML file's beginnings are valid YAML, so this goes by what a whole one holds."""
    target, last_line = _target(config), text.rstrip().rpartition("\n")[2]
    if not (target.endswith("ConfigContainer") or list(config) == ["_target_"]):
        return ""  # Another program wrote it.
    needed = ["model", _LAST_SECTIONS.get(target, "model")]
    if _section(config, "train").get("skip_train", False) is None:  # Bridge 0.4 moved it there.
        needed.append("validation")
    for name in needed:
        if name not in config:
            return f"it has no section `{name}`"
    name = list(config)[-1]
    # A model that was converted from Hugging Face has `train: null`.
    is_begun = config[name] is not None or last_line == f"{name}:"
    if name in _LATE_KEYS and is_begun and _LATE_KEYS[name] not in _section(config, name):
        return f"its section `{name}` has no `{_LATE_KEYS[name]}`"
    is_ended = "\n" in text[len(text.rstrip()) :] or "#" in last_line
    if not (is_ended or last_line.endswith(("null", "true", "false", "}"))):
        return "its last line has no end. If you edited it, add one"
    return ""


def _section(parent: dict[Any, Any], name: str) -> dict[Any, Any]:
    found = parent.get(name)
    return found if isinstance(found, dict) else {}


def _target(section: dict[Any, Any]) -> str:
    found = section.get("_target_")
    return found if isinstance(found, str) else ""
