"""`run_config.yaml`, which Megatron-Bridge and Megatron-LM put into a checkpoint."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from ...runtime.disk.run_config import require_whole, section_of, target_of
from ...runtime.errors import Damaged
from .. import limits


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
    require_whole(path, text, config)
    model = section_of(config, "model")
    sections = section_of(config, "ddp"), model, section_of(model, "transformer")
    settings = {}
    for section in (*sections, section_of(config, "optimizer")):
        for name, value in section.items():
            if isinstance(value, dict) and target_of(value).startswith("torch."):
                value = target_of(value)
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
