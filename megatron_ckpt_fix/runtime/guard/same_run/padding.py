"""Notices a vocabulary that is padded to another size. The softmax runs over the padding too."""

import sys
from typing import Any

from ... import components, kinds
from .findings import Findings

_EMBEDDINGS = ("word_embeddings.weight", "output_layer.weight")


def compare(saved: dict[str, Any], live: dict[str, Any], findings: Findings) -> None:
    before, now = _rows(saved), _rows(live)
    for name in sorted(before.keys() & now.keys()):
        if before[name] != now[name]:
            findings.add_difference(
                kinds.SETTINGS,
                f"the vocabulary is padded to {now[name]} tokens, was {before[name]}, which "
                f"changes the loss: {_advice(before[name], live.get('run', {}).get('bridge'))}",
            )
            return


def _rows(record: dict[str, Any]) -> dict[str, int]:
    weights = record["tensors"].get(components.WEIGHTS, {})
    shapes = {
        name: each[1] for name, each in weights.items() if each and name.endswith(_EMBEDDINGS)
    }
    rows = {name: shape.partition("x")[0] for name, shape in shapes.items()}
    return {name: int(count) for name, count in rows.items() if count.isdigit()}


def _advice(rows: int, is_of_bridge: bool | None) -> str:
    """Both loops pad to a multiple of the option times the tensor-parallel size."""
    state: Any = sys.modules.get("megatron.core.parallel_state")
    is_known = state and state.model_parallel_is_initialized()
    ways = state.get_tensor_model_parallel_world_size() if is_known else 1
    if rows % ways:
        return f"to keep the padding, choose a tensor-parallel size that divides {rows}"
    if is_of_bridge is None:
        return f"to keep the padding, build the model with vocab_size={rows}"
    name = (
        "model.make_vocab_size_divisible_by=" if is_of_bridge else "--make-vocab-size-divisible-by "
    )
    return f"to keep the padding, set {name}{rows // ways}"
