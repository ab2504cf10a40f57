"""Which model parameter each piece of state belongs to, when fp32 and 16-bit ones share a group."""

from typing import Any


def model_params_in_state_order(wrapper: Any) -> list[Any]:
    """The optimizer numbers its state by position, and holds fp32 parameters themselves."""
    groups = zip(wrapper.fp32_from_float16_groups, wrapper.float16_groups, strict=True)
    originals = {id(master): param for pair in groups for master, param in zip(*pair, strict=True)}
    return [originals.get(id(param), param) for param in _held(wrapper)]


def sharded_master_weights(wrapper: Any, sharded_params: dict[int, Any]) -> list[list[Any]]:
    from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

    position = {id(param): index for index, param in enumerate(_held(wrapper))}
    return [
        [
            make_sharded_optimizer_tensor(
                sharded_params[position[id(master)]], master, prefix="optimizer.state.fp32_param"
            )
            for master in masters
        ]
        for masters in wrapper.fp32_from_float16_groups
    ]


def _held(wrapper: Any) -> list[Any]:
    return [param for group in wrapper.optimizer.param_groups for param in group["params"]]
