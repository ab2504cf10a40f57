from ...engine.fix import Before, Edit, Fix, Marker, Place, Replace
from .._places import GATHER_STARTS, distributed_optimizer, float16_optimizer, fp32_optimizer


def _keep_zero(place: Place, state: str) -> Edit:
    store = f"{state}['common_step'] = step"
    repaired = f"if step is not None:\n    {store}"
    return Edit.of(Replace(place, f"if step: {store}", repaired), unless=Marker(place, repaired))


FIX = Fix(
    name="save-at-step-zero",
    title="Allow a checkpoint to be saved before the first update",
    symptom="A save before the first update fails with `KeyError: 'exp_avg'` or `KeyError: "
    "'master_param'`, or a resume from such a save fails with `KeyError: 'step'`.",
    cause="The optimizer's state does not exist yet, and a step of 0 is treated as no step and is "
    "not saved. For the sharded formats, the state is allocated by another fix, "
    "`template-without-is-loading`.",
    upstream="Present in 0.21.0, although that release does save a step of 0.",
    shown_by="native-step-zero-legacy",
    edits=(
        Edit.of(
            *(
                Before(
                    distributed_optimizer("get_parameter_state_dp_zero"),
                    anchor=anchor,
                    code="allocate_state(self)",
                    uses=("exact.fresh_state.allocate_state",),
                )
                for anchor in GATHER_STARTS
            )
        ),
        _keep_zero(float16_optimizer("sharded_state_dict"), "state_dict['optimizer']['state']"),
        _keep_zero(fp32_optimizer("sharded_state_dict"), "state_dict['state']"),
    ),
)
