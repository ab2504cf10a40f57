from ...engine.fix import Before, Edit, Fix, Place
from .._places import (
    GROUPS_PAIRED_IN_ORDER,
    distributed_optimizer,
    float16_optimizer,
    fp32_optimizer,
    scheduler,
)


def _agree(place: Place, saved: str, *anchors: str) -> Edit:
    code = f"agree_on_rates(self, {saved})"
    return Edit.of(
        *(Before(place, at, code, ("exact.param_groups.agree_on_rates",)) for at in anchors)
    )


_NESTED = "state_dict[optimizer_key]['param_groups']"
_FLAT = "state_dict['param_groups']"

FIX = Fix(
    name="lr-change-on-resume",
    title="Honour a new learning rate when the scheduler is overridden",
    symptom="A new `lr` or `min_lr` is silently ignored on resume, even with "
    "`override_opt_param_scheduler`. From 0.19.2, the load fails instead, with a `KeyError` on a "
    "tuple or with `Could not find parameter group`.",
    cause="The saved parameter groups replace the job's own, including their `max_lr` and "
    "`min_lr`. From 0.19.2, those two values are also used to match saved groups to the job's. "
    "With the fix, the new rates apply if the override is set; if it is not, a warning says that "
    "they are ignored.",
    upstream="Present in 0.21.0.",
    reports=("https://github.com/NVIDIA/Megatron-LM/issues/1138",),
    shown_by="new-lr",
    edits=(
        Edit.of(
            Before(
                scheduler("__init__"),
                anchor="self.step(0)",
                code="""
                    if self.override_opt_param_scheduler:
                        keep_configured_rates(self.optimizer)
                """,
                uses=("exact.param_groups.keep_configured_rates",),
            )
        ),
        _agree(
            distributed_optimizer("load_state_dict"),
            'state_dict["optimizer"]["param_groups"]',
            "param_groups_map = {}",
            GROUPS_PAIRED_IN_ORDER,
        ),
        _agree(float16_optimizer("load_state_dict"), _NESTED, f"{_NESTED} = ..."),
        _agree(fp32_optimizer("load_state_dict"), _FLAT, f"{_FLAT} = ..."),
    ),
)
