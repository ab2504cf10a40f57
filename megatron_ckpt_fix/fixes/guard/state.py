from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import LM, LOAD, OPTIMIZER, SAVE, TAKES_GROUP, scheduler

_VERIFYING = (
    "verify_checkpoint(checkpoint_dir)",
    "sharded_strategy, common_strategy = verify_checkpoint_and_load_strategy(..., ..., ...)",
)


def _making_known(place: Place, anchor: str) -> Edit:
    return Edit.of(After(place, anchor, "make_known(self)", ("guard.participants.make_known",)))


def _loading(anchor: str, group: str, given: str) -> After:
    arguments = f"sharded_state_dict, checkpoint_dir, validate_access_integrity{group}"
    code = f"guarded_load = GuardedLoad(\n    {arguments}\n)"
    return After(LOAD, anchor, code, ("guard.hooks.GuardedLoad",), given=given)


def _loading_legacy(finetune: str, optimizer: str, streams: str, given: str = "") -> Before:
    return Before(
        Place(LM, "load_checkpoint"),
        anchor="set_checkpoint_version(state_dict.get('checkpoint_version', 0))",
        code=f"""
            if ckpt_type == CheckpointType.LEGACY:
                is_resume = not (release or {finetune})
                guard_legacy_load(
                    checkpoint_name,
                    model,
                    is_resume and {optimizer},
                    is_resume and {streams},
                )
        """,
        uses=("guard.hooks.guard_legacy_load",),
        given=given,
    )


FIX = Fix(
    name="guard",
    title="Check that a job resumes with the state that it saved",
    symptom="A resume silently loses state because of a fault that none of the other fixes covers.",
    cause="Nothing compares the state that a job resumes with to the state that it had when it "
    "saved. The guard records fingerprints (hashes) of the live state at a save. After a load, it "
    "computes them again before the state is first used, and compares the two.",
    upstream="Release 0.21.0 has no such check.",
    shown_by="test_each_component_is_named_alone_and_strict_mode_raises_on_every_rank",
    edits=(
        _making_known(
            Place("megatron.core.transformer.module", "MegatronModule.sharded_state_dict"),
            "sharded_state_dict = {}",
        ),
        _making_known(Place(OPTIMIZER, "MegatronOptimizer.__init__"), "self.config = config"),
        _making_known(scheduler("__init__"), "self.optimizer = optimizer"),
        Edit.of(
            Before(
                SAVE,
                anchor="sharded_state_dict, state_dict = save_preprocess(..., ..., ...)",
                code="guarded_save = GuardedSave(sharded_state_dict, checkpoint_dir)",
                uses=("guard.hooks.GuardedSave",),
            )
        ),
        Edit.of(
            After(
                SAVE,
                anchor="torch.distributed.barrier()",
                inside="def metadata_finalize_fn(): ...",
                code="guarded_save.finish()",
            )
        ),
        Edit.of(
            *(
                _loading(anchor, group, given)
                for group, given in ((", process_group", TAKES_GROUP), ("", ""))
                for anchor in _VERIFYING
            )
        ),
        Edit.of(
            After(
                LOAD,
                anchor="loaded_state_dict = apply_factory_merges(common_state_dict, ...)",
                code="guarded_load.finish(common_state_dict)",
            )
        ),
        Edit.of(
            Before(
                Place(LM, "save_checkpoint"),
                anchor="start_misc = time()",
                code="""
                    if ckpt_type == CheckpointType.LEGACY:
                        guard_legacy_save(checkpoint_name, model)
                """,
                uses=("guard.hooks.guard_legacy_save",),
            )
        ),
        Edit.of(
            _loading_legacy("finetune", "load_optim", "load_rng", given="load_rng = ..."),
            _loading_legacy("args.finetune", "not args.no_load_optim", "not args.no_load_rng"),
        ),
    ),
)
