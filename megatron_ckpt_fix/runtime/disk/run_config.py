"""Tells whether the loops' `run_config.yaml` is whole. It has no checksum."""

from pathlib import Path
from typing import Any

from ..errors import Damaged

# Both write their keys in alphabetical order, so `_target_` comes first. By the class that it
# names, the last section that every release has.
_LAST_SECTIONS = {
    "megatron.bridge.training.config.ConfigContainer": "train",
    "megatron.training.config.container.PretrainConfigContainer": "validation",
}
_LATE_KEYS = {"train": "train_iters", "validation": "skip_train"}


def require_whole(path: Path, text: str, config: Any) -> None:
    """`config` is what YAML makes of the text."""
    if not isinstance(config, dict):
        raise Damaged(f"{path} {'holds no settings' if text.strip() else 'is empty'}")
    if reason := _sign_of_a_cut(text, config):
        raise Damaged(f"{path} is cut short: {reason}")


def _sign_of_a_cut(text: str, config: dict[Any, Any]) -> str:
    """Most of a YAML file's beginnings are valid YAML, so this goes by what a whole one holds."""
    target, last_line = target_of(config), text.rstrip().rpartition("\n")[2]
    if not (target.endswith("ConfigContainer") or list(config) == ["_target_"]):
        return ""  # Another program wrote it.
    needed = ["model", _LAST_SECTIONS.get(target, "model")]
    if section_of(config, "train").get("skip_train", False) is None:  # Bridge 0.4 moved it there.
        needed.append("validation")
    for name in needed:
        if name not in config:
            return f"it has no section `{name}`"
    name = list(config)[-1]
    # A model that was converted from Hugging Face has `train: null`.
    is_begun = config[name] is not None or last_line == f"{name}:"
    if name in _LATE_KEYS and is_begun and _LATE_KEYS[name] not in section_of(config, name):
        return f"its section `{name}` has no `{_LATE_KEYS[name]}`"
    is_ended = "\n" in text[len(text.rstrip()) :] or "#" in last_line
    if not (is_ended or last_line.endswith(("null", "true", "false", "}"))):
        return "its last line has no end. If you edited it, add one"
    return ""


def section_of(parent: dict[Any, Any], name: str) -> dict[Any, Any]:
    found = parent.get(name)
    return found if isinstance(found, dict) else {}


def target_of(section: dict[Any, Any]) -> str:
    found = section.get("_target_")
    return found if isinstance(found, str) else ""
