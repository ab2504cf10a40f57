"""The dtype in a bucket's key, which releases spell in two ways."""

import re
from typing import Any

_DTYPE_IN_KEY = re.compile(r"\.dtype_(?:param_torch:(\w+)|\(torch\.(\w+), torch\.\w+\))\.")


def use_stored_dtype_keys(template: Any, common_state: dict[str, Any], path: object) -> None:
    """Spell each bucket's dtype as the checkpoint does. Its version stamp may be too low."""
    from megatron.core.dist_checkpointing import load_tensors_metadata
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    if common_state.get("checkpoint_version", 0) >= 3.1:
        return
    pieces = [p for p in nested_values(template) if _DTYPE_IN_KEY.search(getattr(p, "key", ""))]
    stored = {_neutral(key): key for key in load_tensors_metadata(str(path))} if pieces else {}
    for piece in pieces:
        piece.key = stored.get(_neutral(piece.key), piece.key)


def _neutral(key: str) -> str:
    return _DTYPE_IN_KEY.sub(lambda match: f".{match[1] or match[2]}.", key)
