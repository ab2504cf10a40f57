from ...engine.fix import Edit, Fix, Place, Replace
from .._places import TORCH_STRATEGY


def _naming(statement: str) -> Edit:
    return Edit.of(
        Replace(
            Place(TORCH_STRATEGY, "MCoreLoadPlanner.create_local_plan"),
            anchor=statement,
            code="with naming_absent_keys(self):\n    " + statement.replace("\n", "\n    "),
            uses=("storage.absent_keys.naming_absent_keys",),
        )
    )


FIX = Fix(
    name="missing-key-unexplained",
    title="Say on every rank which keys a checkpoint lacks, and how to go on",
    symptom="A load fails with `KeyError: ... from model not in state dict` and a list of all the "
    "checkpoint's keys, or with `Missing key in checkpoint state_dict`. From 0.18.2, the ranks "
    "that do not ask for that key go on waiting.",
    cause="The planner stops at the first absent key, and only on the ranks that ask for it.",
    upstream="Present in 0.21.0.",
    shown_by="test_a_missing_key_is_one_error_on_every_rank",
    needs=("checkpoint-read-unchecked",),
    edits=(
        _naming(
            "self._validate_global_shapes(self.metadata, self.shapes_validation_sharded_tensors)"
        ),
        _naming(
            "with self._temporarily_bypass_shape_validation():\n"
            "    local_plan = super().create_local_plan()"
        ),
    ),
)
