from ...engine.fix import Before, Edit, Fix, Place
from .._places import LOAD, SAVE


def _postponing(place: Place, anchor: str) -> Edit:
    change = Before(
        place,
        anchor,
        code="_until_the_return = FullCollectionsPostponed()",
        uses=("storage.speed.full_collections.FullCollectionsPostponed",),
    )
    return Edit.of(change)


FIX = Fix(
    name="collector-searches-whole-job",
    title="Postpone full garbage collections during a save or a load",
    symptom="With many shards, a quarter of the CPU time of a save goes to Python's garbage "
    "collector.",
    cause="Planning makes several objects for each shard. Each time that those have grown by a "
    "quarter, Python searches every object of the job for cycles.",
    upstream="Present in 0.21.0.",
    shown_by="test_no_full_collection_runs_during_a_save_or_a_load",
    edits=(
        _postponing(SAVE, "if content_metadata is not None: ..."),
        _postponing(
            LOAD,
            "sharded_state_dict, nonpersistent_state_dict, sh_ten_factories = load_preprocess(...)",
        ),
    ),
)
