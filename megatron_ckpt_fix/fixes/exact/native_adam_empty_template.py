from ...engine.fix import Before, Edit, Fix
from .._places import distributed_optimizer

FIX = Fix(
    name="native-adam-empty-template",
    title="Let torch's Adam build a state dict before its first update",
    symptom="Without Transformer Engine and Apex, a resume fails with a bare `AssertionError` at "
    "`assert len(steps) == 1` in `DistributedOptimizer.state_dict`.",
    cause="A load first asks the new optimizer for its state dict, as a template to load into. "
    "`state_dict` requires exactly one step value, but torch's Adam has no state, and so no step, "
    "before its first update.",
    upstream="Present in 0.21.0.",
    shown_by="native-step-zero-legacy",
    unmasks=("shared-step-tensor",),
    edits=(
        Edit.of(
            Before(
                distributed_optimizer("state_dict"),
                anchor="assert len(steps) == 1",
                code="steps = steps or [0.0]  # No state exists before the first update.",
            )
        ),
        # With the assertion gone, a template without moments would load without them, silently.
        Edit.of(
            Before(
                distributed_optimizer("sharded_state_dict"),
                anchor="state_dict = self.state_dict()",
                code="allocate_native_adam_state(self.optimizer)",
                uses=("exact.native_adam.allocate_native_adam_state",),
            )
        ),
    ),
)
