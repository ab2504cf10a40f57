from ...engine.fix import Before, Edit, Fix, Place, Replace

_MODULE = "megatron.core.dist_checkpointing.tensor_aware_state_dict"
_SAVE = Place(_MODULE, "MCoreTensorAwareStateDict.from_state_dict")
_LOAD = Place(_MODULE, "MCoreTensorAwareStateDict.to_state_dict")
_STORED = "MCoreTensorAwareStateDict(common=common_state_dict, sharded_state_dict=sharded_part)"

FIX = Fix(
    name="guard-local-checkpoints",
    title="Check a resume from a local checkpoint too",
    symptom="Nothing says whether a resume from a local non-persistent checkpoint has lost state.",
    cause="Such a checkpoint does not pass through `dist_checkpointing.save` and `load`, and its "
    "ranks share no folder. The fix stores the guard's fingerprints inside each rank's file.",
    upstream="Release 0.21.0 has no such check.",
    shown_by="test_a_resume_from_a_local_checkpoint_ends_in_a_verdict",
    needs=("guard",),
    edits=(
        Edit.of(
            Before(
                _SAVE,
                anchor="cls._validate_params(algo)",
                code="guard_snapshot = fingerprint(sharded_state_dict)",
                uses=("guard.saving.fingerprint",),
            )
        ),
        Edit.of(
            Replace(
                _SAVE,
                anchor=f"return {_STORED}, cacheable_distribution",
                code=f"""
                    tensor_aware = {_STORED}
                    return with_snapshot(tensor_aware, guard_snapshot), cacheable_distribution
                """,
                uses=("guard.local_checkpoints.with_snapshot",),
            )
        ),
        Edit.of(
            Before(
                _LOAD,
                anchor="sharded_state_dict, nonpersistent_state_dict, sh_ten_factories = "
                "load_preprocess(sharded_state_dict)",
                code="""
                    guarded_load = GuardedLocalLoad(
                        self, sharded_state_dict, validate_access_integrity
                    )
                """,
                uses=("guard.local_checkpoints.GuardedLocalLoad",),
            )
        ),
        Edit.of(
            Before(
                _LOAD,
                anchor="if return_mismatch_keys: ...",
                code="guarded_load.finish(recreated_state_dict)",
            )
        ),
    ),
)
