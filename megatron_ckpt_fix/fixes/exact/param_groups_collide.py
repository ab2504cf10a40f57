from ...engine.fix import After, Before, Edit, Fix, Passage, Place
from .._places import GROUPS_PAIRED_IN_ORDER, OPTIMIZER, distributed_optimizer

_USES = ("exact.param_groups.saved_counterparts",)
_LOAD = distributed_optimizer("load_state_dict")
_REORDER = Place(OPTIMIZER, "MegatronOptimizer._filter_and_reorder_param_groups")

FIX = Fix(
    name="param-groups-collide",
    title="Restore each parameter group from its own saved settings",
    symptom="Two parameter groups, such as those that `decoupled_lr` creates, silently both resume "
    "with the settings of the later one. On 0.13.1, the groups of a later pipeline stage may also "
    "get each other's weight decay.",
    cause="Saved groups are matched to the job's groups by a few keys, so groups that differ only "
    "in other settings overwrite each other. The distributed optimizer of 0.13.1 matches them by "
    "position instead, and every stage is given the groups of the first stage.",
    upstream="Release 0.19.2 adds the learning-rate and weight-decay overrides to those keys, "
    "through https://github.com/NVIDIA/Megatron-LM/pull/4705. Groups that differ only in other "
    "settings still collide in 0.21.0.",
    shown_by="decoupled-lr",
    edits=(
        Edit.of(
            After(
                _LOAD,
                anchor="for inner_param_group in inner_state_dict['param_groups']: ...",
                code="""
                    # Several groups may share an identifier.
                    for index, saved in saved_counterparts(
                        inner_state_dict["param_groups"], state_dict["optimizer"]["param_groups"]
                    ).items():
                        params = state_dict_param_groups[index]["params"]
                        state_dict_param_groups[index] = {**saved, "params": params}
                """,
                uses=_USES,
                passages=(Passage(_LOAD, ("param_groups_map[needed_groups] = param_group",)),),
            ),
            Before(
                _LOAD,
                anchor=GROUPS_PAIRED_IN_ORDER,
                code="""
                    # The saved groups may be another pipeline stage's, in another order.
                    state_dict = with_groups_like(inner_state_dict["param_groups"], state_dict)
                """,
                uses=("exact.param_groups.with_groups_like",),
            ),
        ),
        Edit.of(
            Before(
                _REORDER,
                anchor="return final_groups",
                code="""
                    # Several groups may share an identifier.
                    counterparts = saved_counterparts(current_groups, state_dict_groups)
                    for index, saved in counterparts.items():
                        final_groups[index] = {**saved, 'params': params_in_state_dict_order[index]}
                """,
                uses=_USES,
                passages=(Passage(_REORDER, ("group = loaded_groups_map[key]",), ("group",)),),
            )
        ),
    ),
)
