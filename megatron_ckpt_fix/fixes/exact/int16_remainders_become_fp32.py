from ...engine.fix import Before, Edit, Fix
from .._places import SETTER

FIX = Fix(
    name="int16-remainders-become-fp32",
    title="Cast master weight remainders back to int16 on load",
    symptom="With the precision-aware optimizer and any format but `dp_reshardable`: "
    "`AssertionError` in Transformer Engine's `set_scaled_state` at load.",
    cause="The master weights' int16 low halves are gathered into fp32 buffers, and never cast "
    "back.",
    upstream="Present in 0.21.0.",
    shown_by="precise-fully",
    edits=(
        Edit.of(
            Before(
                SETTER,
                anchor="self.optimizer.set_scaled_state(sharded_model_param, 'master_param', v)",
                code="v = as_stored_master(self.optimizer.state[sharded_model_param], v)",
                uses=("exact.formats.as_stored_master",),
            )
        ),
    ),
)
