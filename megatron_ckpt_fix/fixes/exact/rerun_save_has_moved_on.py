from ...engine.fix import After, Edit, Fix, Place, Replace
from .._places import BRIDGE, LM
from ._rerun import at_a_resume

_RESTORE = "tensor_parallel.get_cuda_rng_tracker().set_states({})"
_STATES = 'state_dict["rng_tracker_states"]'


def _copying(module: str, function: str) -> Edit:
    comment = "# A copy: the tracker writes into it, and the step may be rewound again."
    code = f"{comment}\n{_RESTORE.format(f'dict({_STATES})')}"
    return Edit.of(Replace(Place(module, function), _RESTORE.format(_STATES), code))


def _saving(module: str, iteration: str) -> Edit:
    return Edit.of(
        After(
            Place(module, "save_checkpoint"),
            anchor="rerun_state = ...",
            code=f"""
                rewind_for_save(
                    rerun_state_machine, rerun_state, model, {iteration}, train_data_iterator
                )
            """,
            uses=("exact.mid_step.rewind_for_save",),
        )
    )


FIX = Fix(
    name="rerun-save-has-moved-on",
    title="Rewind a step fully before the rerun state machine saves it",
    symptom="After the rerun state machine has saved a checkpoint for an unexpected result, the "
    "replayed step silently has other dropout, and another expert bias. That save may overwrite a "
    "good checkpoint of the same iteration.",
    cause="The machine rewinds the step twice. The first time it hands its own copy of the "
    "model-parallel random streams to the tracker, which then advances it. It never rewinds "
    "buffers that the passes change.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_save_in_the_middle_of_a_step_resumes_exactly",
    edits=(
        _copying("megatron.training.initialize", "initialize_megatron"),
        _copying("megatron.bridge.training.initialize", "init_rerun_state"),
        _saving(LM, "iteration"),
        _saving(BRIDGE, "train_state.step"),
        *at_a_resume("warn_of_mid_step(state_dict, model)", "exact.mid_step.warn_of_mid_step"),
    ),
)
