from ...engine.fix import Edit, Fix, Replace
from .._places import float16_optimizer, fp32_optimizer

FIX = Fix(
    name="sgd-has-no-state-initialiser",
    title="Allocate SGD's momentum buffers before a load",
    symptom="With SGD, a load fails with `TypeError: 'NoneType' object is not callable` while the "
    "optimizer builds the state dict to load into.",
    cause="Megatron gives SGD no `init_state_fn` to allocate its state, but calls that function "
    "anyway.",
    upstream="Present in 0.21.0.",
    shown_by="sgd",
    edits=tuple(
        Edit.of(
            Replace(
                place,
                anchor="self.init_state_fn(self.optimizer, self.config)",
                code="(self.init_state_fn or allocate_momentum)(self.optimizer, self.config)",
                uses=("exact.fresh_state.allocate_momentum",),
            )
        )
        for place in (
            float16_optimizer("state_dict"),
            float16_optimizer("sharded_state_dict"),
            fp32_optimizer("sharded_state_dict"),
        )
    ),
)
