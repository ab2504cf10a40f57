from ...engine.fix import Before, Edit, Fix, Place


def _concluding(place: Place, counters: str, arguments: str = "") -> Before:
    return Before(
        place,
        anchor=f"if {counters}.do_valid: ...",
        code=f"announce_end_of_training({arguments})",
        uses=("guard.loop_hooks.announce_end_of_training",),
    )


_LM = Place("megatron.training.training", "pretrain")
_BRIDGE = Place("megatron.bridge.training.pretrain", "_pretrain")

FIX = Fix(
    name="guard-evaluation",
    title="Check a load that no training follows",
    symptom="Megatron-LM or Megatron-Bridge evaluates a checkpoint without training, and nothing "
    "says whether it has the saved weights.",
    cause="The guard compares at the first update, and such a job has none. The fix has it compare "
    "before the final evaluation instead.",
    upstream="Release 0.21.0 has no such check.",
    shown_by="test_a_job_that_does_not_train_gets_a_verdict",
    needs=("guard",),
    edits=(
        Edit.of(_concluding(_LM, "args"), _concluding(_LM, "train_state")),
        Edit.of(_concluding(_BRIDGE, "state.train_state", "state")),
    ),
)
