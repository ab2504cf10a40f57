from ...engine.fix import Before, Edit, Fix, Place, Replace
from .._places import OPTIMIZER, distributed_optimizer, float16_optimizer, scheduler

_HOME = "exact.absent_state"


def _naming(part: str, state: str) -> Edit:
    load = f"{part}.load_state_dict({state})"
    code = f"with absences_named({part}, {state}):\n    {load}"
    place = Place(OPTIMIZER, "ChainedOptimizer.load_state_dict")
    return Edit.of(Replace(place, load, code, (f"{_HOME}.absences_named",)))


def _warning(place: Place) -> Edit:
    return Edit.of(
        Before(
            place,
            anchor="if 'grad_scaler' not in state_dict: ...",
            code="warn_of_new_scale(self.grad_scaler, state_dict)",
            uses=(f"{_HOME}.warn_of_new_scale",),
        )
    )


FIX = Fix(
    name="absent-state-unexplained",
    title="Name what the optimizer or scheduler does not find in a checkpoint",
    symptom="A resume with another precision, optimizer or set of parameter groups fails with a "
    "bare `KeyError`, such as `'state'`, `'scale'` or a tuple. In the legacy format the other "
    "data-parallel ranks wait. A loss scale that was not saved silently starts again.",
    cause="The loaders of the optimizers, the loss scaler and the scheduler take their keys for "
    "granted.",
    upstream="Present in 0.21.0.",
    shown_by="test_absent_state_is_named",
    edits=(
        _naming("self.chained_optimizers[0]", "state_dict"),
        _naming("optimizer", "state"),
        _warning(distributed_optimizer("load_state_dict")),
        _warning(float16_optimizer("load_state_dict")),
        Edit.of(
            Before(
                distributed_optimizer("load_parameter_state_from_dp_zero"),
                anchor="for gbuf_idx, gbuf_range_maps in enumerate(self.gbuf_ranges): ...",
                code="require_gathered_dtypes(self, state_dict)",
                uses=(f"{_HOME}.require_gathered_dtypes",),
            )
        ),
        Edit.of(
            Before(
                scheduler("load_state_dict"),
                anchor="if 'start_lr' in state_dict: ...",
                code="state_dict = explained_schedule(state_dict)",
                uses=(f"{_HOME}.explained_schedule",),
            )
        ),
    ),
)
