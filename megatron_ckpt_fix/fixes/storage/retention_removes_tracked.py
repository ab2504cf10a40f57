from ...engine.fix import After, Before, Edit, Fix, Marker, Place
from .._places import BRIDGE, LM

_HELPERS = "storage.retention"
_BRIDGE_SAVE = Place(BRIDGE, "save_checkpoint")


def _cleanup(module: str, iteration: str) -> tuple[Edit, ...]:
    place = Place(module, "cleanup_old_non_persistent_checkpoint")
    changes = (
        After(
            Place(module, "save_checkpoint"),
            anchor="start_ckpt = time()",
            code=f"note_save({iteration})",
            uses=(f"{_HELPERS}.note_save",),
        ),
        Before(
            place,
            anchor="print_rank_0(f'Non-persistent checkpoints scheduled for removal: "
            "{rm_iter_ckpts}')",
            code="rm_iter_ckpts = removable("
            "rm_iter_ckpts, sorted_iter_ckpts, save_dir, leave_ckpt_num)",
            uses=(f"{_HELPERS}.removable",),
        ),
    )
    listings = (
        After(
            place,
            anchor=f"iter_ckpts = save_dir.{search}(...)",
            code="iter_ckpts = numbered(iter_ckpts)",
            uses=(f"{_HELPERS}.numbered",),
        )
        for search in ("rglob", "glob")
    )
    return Edit.of(*listings), *map(Edit.of, changes)


_RETAINING = (
    After(
        Place(LM, "save_checkpoint"),
        anchor=f"if {system}.path.exists(tracker_filename): ...",
        inside="if save_retain_interval is not None: ...",
        code="""
            # What gets deleted is the persistent checkpoint of that number, and it must be older.
            if non_persistent_ckpt or prev_iteration > iteration:
                prev_iteration = 0
        """,
    )
    for system in ("os", "maybe_msc.os")
)

FIX = Fix(
    name="retention-removes-tracked",
    title="Never delete the checkpoint that a tracker names",
    symptom="With `most_recent_k`, `save_retain_interval` or global non-persistent checkpoints, a "
    "save deletes the checkpoint that the tracker names, which may be the only one.",
    cause="The cleanup keeps the `iter_*` folders with the highest numbers and reads no tracker. "
    "So a data loader's folder, an unfinished save, or what a rollback has left behind takes the "
    "checkpoint's place. In Megatron-LM, `save_retain_interval` also takes a number from the "
    "non-persistent tracker and deletes the persistent checkpoint that has it.",
    upstream="Present in Megatron-LM 0.21.0. Megatron-Bridge 0.8.0 counts neither nested folders "
    "nor, in an asynchronous save, later ones, but still deletes the tracked checkpoint after a "
    "rollback.",
    shown_by="test_retention_keeps_the_tracked_checkpoint",
    reports=tuple(
        f"https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/{number}"
        for number in (4678, 4820, 5184, 5296)
    ),
    edits=(
        *_cleanup(LM, "iteration"),
        Edit.of(*_RETAINING, unless=Marker.never_mentions(LM, "save_retain_interval")),
        *_cleanup(BRIDGE, "state.train_state.step"),
        Edit.of(
            After(
                _BRIDGE_SAVE,
                anchor="previous_step = int(previous_metadata)",
                code="""
                    if previous_step > step:  # Of the run before a rollback, and not an older one.
                        previous_step = 0
                """,
            ),
            unless=Marker.never_mentions(BRIDGE, "save_retain_interval"),
        ),
    ),
)
