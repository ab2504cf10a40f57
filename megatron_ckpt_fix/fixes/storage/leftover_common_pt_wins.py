from ...engine.fix import After, Edit, Fix, Marker, Place
from .._places import SAVE, SERIALIZATION

FIX = Fix(
    name="leftover-common-pt-wins",
    title="Ignore a common.pt that an older checkpoint left behind",
    symptom="After a save into a folder that holds an older release's checkpoint, a load silently "
    "combines the new tensors with the old iteration, arguments and scheduler state.",
    cause="From 0.19.2, the common (non-sharded) state is stored with the tensors. But the load "
    "still prefers a `common.pt` if the folder has one.",
    upstream="Present in 0.21.0.",
    shown_by="test_a_leftover_common_file_is_ignored",
    edits=(
        Edit.of(
            After(
                Place(SERIALIZATION, "_legacy_common_state_exists"),
                anchor="path = ...",
                code="""
                    if os.path.exists(path) and holds_common_state(checkpoint_dir):
                        return False
                """,
                uses=("disk.unfinished.holds_common_state",),
            ),
            unless=Marker(SAVE, "sharded_state_dict['common_state'] = ...", absent=True),
        ),
    ),
)
