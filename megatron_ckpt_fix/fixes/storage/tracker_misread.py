from ...engine.fix import Edit, Fix, Marker, Place, Replace
from .._places import BRIDGE, LM


def _reading(module: str, function: str, statement: str, is_optional: bool = False) -> Edit:
    place, anchor = Place(module, function), statement.format("f.read().strip()")
    code = statement.format("read_tracker(tracker_filename, f)")
    return Edit.of(
        Replace(place, anchor, code, ("storage.trackers.read_tracker",)),
        unless=Marker(place, anchor, absent=True) if is_optional else None,
    )


FIX = Fix(
    name="tracker-misread",
    title="Accept a hand-edited tracker file and explain an invalid one",
    symptom="The job prints `ERROR: Invalid metadata file` and exits with status 0 if the tracker "
    "file, `latest_checkpointed_iteration.txt`, is empty or garbled, or was saved by an editor "
    "with a byte order mark.",
    cause="The training loops treat a tracker file that holds anything but plain digits as "
    "invalid, and then exit with the status for success.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_typed_tracker_works",
    edits=(
        _reading(LM, "read_metadata", "metastring = {}"),
        _reading(LM, "save_checkpoint", "prev_iteration = int({})", is_optional=True),
        _reading(BRIDGE, "read_metadata", "metastring = {}"),
        _reading(BRIDGE, "save_checkpoint", "previous_metadata = {}", is_optional=True),
    ),
)
