"""Where the loops load the state of the rerun state machine."""

from ...engine.fix import Before, Edit, Place
from .._places import BRIDGE, LM

LM_LOAD, BRIDGE_LOAD = Place(LM, "load_checkpoint"), Place(BRIDGE, "_load_checkpoint_from_path")


def at_a_resume(call: str, helper: str) -> tuple[Edit, Edit]:
    """Makes the call once the checkpoint is read, unless only its weights are wanted."""

    def change(place: Place, finetune: str) -> Before:
        code = f"if optimizer is not None and not (release or {finetune}):\n    {call}"
        return Before(place, "if not ignore_rerun_state: ...", code, (helper,))

    return (
        Edit.of(change(LM_LOAD, "finetune"), change(LM_LOAD, "args.finetune")),
        Edit.of(change(BRIDGE_LOAD, "cfg.checkpoint.finetune")),
    )
