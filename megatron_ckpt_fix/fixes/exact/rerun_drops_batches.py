from ...engine.fix import After, Before, Edit, Fix, Place
from ._rerun import at_a_resume

_USES = ("exact.rerun_batches.give_back_batches",)

FIX = Fix(
    name="rerun-drops-batches",
    title="Replay an interrupted step on its own batches",
    symptom="With a data loader that saves its position, such as Energon's, a resume from the "
    "rerun state machine's checkpoint silently skips the batches of the interrupted step.",
    cause="The loader is saved after it has given those batches. The checkpoint holds them too, "
    "but the machine loads them only in the step after the replay, and then drops them.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_an_interrupted_step_gets_its_batches_again",
    edits=(
        *at_a_resume(
            "keep_batches(get_rerun_state_machine(), state_dict)",
            "exact.rerun_batches.keep_batches",
        ),
        Edit.of(
            Before(
                Place("megatron.training.training", "pretrain"),  # Frameworks replace `train`.
                anchor="iteration, num_floating_point_operations_so_far = ...",
                code="""
                    if getattr(args, "dataloader_save", None):
                        give_back_batches(
                            get_rerun_state_machine(), train_data_iterator, "save_state"
                        )
                """,
                uses=_USES,
            )
        ),
        Edit.of(
            After(
                Place("megatron.bridge.training.train", "train"),
                anchor="rerun_state_machine = get_rerun_state_machine()",
                code='give_back_batches(rerun_state_machine, train_data_iterator, "restore_state")',
                uses=_USES,
            )
        ),
    ),
)
