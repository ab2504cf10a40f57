from ...engine.fix import Before, Edit, Fix, Marker, Passage, Replace
from .._places import distributed_optimizer, float16_optimizer

_RANGES = distributed_optimizer("_build_optimizer_group_ranges")
_SHARDED = float16_optimizer("sharded_state_dict")
_IN_ORDER = Marker(_SHARDED, "def model_params_in_optimizer_order(): ...")
# A tree may instead have changed the order in which the optimizer holds them.
_FP32_FIRST = Passage(
    distributed_optimizer("_build_model_and_main_param_groups"),
    tuple(
        f"group_range['orig_group']['params'] = [*shard_fp32_params_this_group, *{others}]"
        for others in (
            "shard_fp32_from_float16_params_this_group",
            "shard_float16_params_this_group",
        )
    ),
)

FIX = Fix(
    name="mixed-dtype-index-mismatch",
    title="Number fp32 and 16-bit parameters in the optimizer's order",
    symptom="If a 16-bit model has some fp32 parameters, a save fails with a size mismatch or a "
    "`KeyError`. If the sizes happen to agree, one parameter's optimizer state is silently saved "
    "as another's.",
    cause="The checkpoint code numbers the parameters of a group in one order, while the optimizer "
    "holds them in a different order.",
    upstream="Repaired in 0.20.1. See https://github.com/NVIDIA/Megatron-LM/pull/5835 for the "
    "distributed optimizer (on the `dev` branch), and "
    "https://github.com/NVIDIA/Megatron-LM/pull/5929 for the non-distributed one.",
    shown_by="fp32-params",
    edits=(
        Edit.of(
            Before(
                _RANGES,
                anchor="return local_param_group_map, group_ranges",
                code="""
                    # The optimizer holds each group's fp32 parameters ahead of the others.
                    for group_index, group_range in enumerate(group_ranges):
                        params = group_range["params"]
                        ordered = sorted(params, key=lambda param: param.dtype != torch.float32)
                        for group_order, param in enumerate(ordered):
                            local_param_group_map[param] = (group_index, group_order)
                """,
                passages=(_FP32_FIRST,),
            ),
            unless=Marker(_RANGES, "main_param_order = ..."),
        ),
        Edit.of(
            Replace(
                _SHARDED,
                anchor="id_to_sharded_param_map = get_param_id_to_sharded_param_map("
                "..., chain.from_iterable(g for g in self.float16_groups))",
                code="""
                    id_to_sharded_param_map = get_param_id_to_sharded_param_map(
                        model_sharded_state_dict, model_params_in_state_order(self)
                    )
                """,
                uses=("exact.mixed_dtypes.model_params_in_state_order",),
            ),
            unless=_IN_ORDER,
        ),
        Edit.of(
            Replace(
                _SHARDED,
                anchor="state_dict['fp32_from_fp16_params'] = "
                "[... for fp32_group, state_group in ...]",
                code="state_dict['fp32_from_fp16_params'] = "
                "sharded_master_weights(self, id_to_sharded_param_map)",
                uses=("exact.mixed_dtypes.sharded_master_weights",),
            ),
            unless=_IN_ORDER,
        ),
    ),
)
