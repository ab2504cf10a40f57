from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import BRIDGE, LM, LOAD, SAVE, SPLIT

_HELPERS = "storage.provenance"


def _loading(module: str, function: str) -> Edit:
    return Edit.of(
        Before(
            Place(module, function),
            anchor="set_checkpoint_version(state_dict.get('checkpoint_version', 0))",
            code="note_loop_load(checkpoint_name, load_dir, optimizer)",
            uses=(f"{_HELPERS}.note_loop_load",),
        )
    )


def _saving(module: str) -> Edit:
    return Edit.of(
        After(
            Place(module, "save_checkpoint"),
            anchor="tracker_filename = get_checkpoint_tracker_filename(save_dir)",
            code="""
                if ckpt_type != CheckpointType.LOCAL and ckpt_format != "torch_dist":
                    record_loop_save(checkpoint_name, "optimizer" in state_dict)
            """,
            uses=(f"{_HELPERS}.record_loop_save",),
        )
    )


FIX = Fix(
    name="ancestry-unrecorded",
    title="Record in each save which checkpoint it descends from",
    symptom="After a rollback, nothing tells the run's checkpoints from those of the attempt that "
    "was thrown away, so whoever goes back by number may resume the wrong run.",
    cause="A checkpoint does not record which one its job came from.",
    upstream="Present in 0.21.0.",
    shown_by="test_the_advice_passes_over_an_abandoned_attempt",
    edits=(
        Edit.of(
            Before(
                SAVE,
                anchor=SPLIT,
                code="record_save(checkpoint_dir, sharded_state_dict)",
                uses=(f"{_HELPERS}.record_save",),
            )
        ),
        Edit.of(
            After(
                LOAD,
                anchor="loaded_state_dict = apply_factory_merges(common_state_dict, ...)",
                code="note_load(checkpoint_dir, sharded_state_dict)",
                uses=(f"{_HELPERS}.note_load",),
            )
        ),
        _loading(LM, "load_checkpoint"),
        _saving(LM),
        _loading(BRIDGE, "_load_checkpoint_from_path"),
        _saving(BRIDGE),
        Edit.of(
            After(
                Place(BRIDGE, "save_checkpoint"),
                anchor="ckpt_cfg = cfg.checkpoint",
                code="expect_bridge_files()",
                uses=(f"{_HELPERS}.expect_bridge_files",),
            )
        ),
    ),
)
