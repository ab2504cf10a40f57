from ...engine.fix import After, Edit, Fix, Marker, Place
from .._places import LM

_LOAD = Place(LM, "load_checkpoint")

FIX = Fix(
    name="legacy-ckpt-step-ignored",
    title="Load legacy optimizer state from the step given by --ckpt-step",
    symptom="In Megatron-LM, `--ckpt-step` with `--ckpt-format torch` loads that step's weights, "
    "but silently takes the optimizer state and the iteration count from the latest checkpoint.",
    cause="To find the distributed optimizer's file, the load reads "
    "`latest_checkpointed_iteration.txt` a second time, and this time it ignores the step that was "
    "requested.",
    upstream="Repaired in Megatron-LM 0.21.0.",
    shown_by="test_the_ckpt_step_fix_is_needed",
    edits=(
        Edit.of(
            After(
                _LOAD,
                anchor="iteration, release = read_metadata(tracker_filename)",
                code="""
                    # The optimizer's file must be of the step that the weights came from.
                    iteration = getattr(args, "ckpt_step", None) or iteration
                """,
            ),
            unless=Marker(
                _LOAD, "iteration, release, _ = _resolve_load_iteration(..., ckpt_step=...)"
            ),
        ),
    ),
)
