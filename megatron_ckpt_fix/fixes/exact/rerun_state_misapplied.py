from ...engine.fix import Edit, Fix, Replace
from ._rerun import BRIDGE_LOAD, LM_LOAD

FIX = Fix(
    name="rerun-state-misapplied",
    title="Resume normally from rerun state that holds no step to replay",
    symptom="A resume from the checkpoint that was saved after a transient fault dies with "
    "`TypeError: 'NoneType' object is not subscriptable`. Megatron-Bridge also silently takes "
    "`rerun_mode` from an ordinary checkpoint.",
    cause="The load copies the saved state and mode into the rerun state machine, which then "
    "tries to finish a rerun whose starting point was kept only in memory.",
    upstream="From 0.18.2 on, megatron-core saves no such checkpoint, but 0.21.0 still dies on an "
    "older one. Megatron-Bridge 0.8.0 keeps the configured mode.",
    shown_by="test_a_save_after_a_transient_fault_resumes_exactly",
    reports=(
        "https://github.com/NVIDIA/Megatron-LM/issues/3884",
        "https://github.com/NVIDIA/Megatron-LM/pull/3981",
    ),
    edits=tuple(
        Edit.of(
            Replace(
                place,
                anchor="get_rerun_state_machine()"
                ".load_state_dict(state_dict['rerun_state_machine'])",
                code="""
                    get_rerun_state_machine().load_state_dict(
                        applicable(state_dict["rerun_state_machine"], get_rerun_state_machine())
                    )
                """,
                uses=("exact.rerun_state.applicable",),
            )
        )
        for place in (LM_LOAD, BRIDGE_LOAD)
    ),
)
