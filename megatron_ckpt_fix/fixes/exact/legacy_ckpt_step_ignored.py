from ...engine.fix import After, Edit, Fix, Marker, Place
from .._places import LM

_LOAD = Place(LM, "load_checkpoint")

FIX = Fix(
    name="legacy-ckpt-step-ignored",
    title="Load legacy optimizer state from the step given by --ckpt-step",
    symptom="Silent. In Megatron-LM, `--ckpt-step` with `--ckpt-format torch` loads that step's "
    "weights, but the latest step's optimizer state and iteration count.",
    cause="To find the distributed optimizer's file, the loader reads the tracker a second time, "
    "and this time forgets the step that was asked for.",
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
