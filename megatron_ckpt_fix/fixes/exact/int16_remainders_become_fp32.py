from ...engine.fix import Before, Edit, Fix
from .._places import SETTER

FIX = Fix(
    name="int16-remainders-become-fp32",
    title="Cast master weight remainders back to int16 on load",
    symptom="With the precision-aware optimizer and any format other than `dp_reshardable`, a load "
    "fails with an `AssertionError` in Transformer Engine's `set_scaled_state`.",
    cause="The optimizer keeps only the low 16 bits of each master weight, as int16 remainders. "
    "The save gathers them into fp32 buffers, and the load never casts them back.",
    upstream="Present in 0.21.0. A repair is proposed in "
    "https://github.com/NVIDIA/Megatron-LM/pull/4222.",
    shown_by="precise-fully",
    edits=(
        Edit.of(
            Before(
                SETTER,
                anchor="self.optimizer.set_scaled_state(sharded_model_param, 'master_param', v)",
                code="v = as_stored_master(self.optimizer.state[sharded_model_param], v)",
                uses=("exact.remainders.as_stored_master",),
            )
        ),
    ),
)
