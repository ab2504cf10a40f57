from ...engine.fix import After, Before, Edit, Fix
from .._places import NO_BUCKET_FORMAT, SAVE, SPLIT, distributed_optimizer


def _noting_groups(index_map: str) -> Before:
    return Before(
        distributed_optimizer("__init__"),
        anchor=f"{index_map}, self.opt_group_ranges = ...",
        code="""
            # From here on, the groups hold only this data-parallel rank's parameters.
            self.group_of_every_param = {
                param: number
                for number, group in enumerate(self.optimizer.param_groups)
                for param in group["params"]
            }
        """,
    )


FIX = Fix(
    name="buckets-unmapped",
    title="Save a map of the dp_reshardable buckets",
    symptom="Nothing can tell which tensor a part of `dp_reshardable` optimizer state belongs to, "
    "except a job with the parallel layout and the bucket size that saved it.",
    cause="The format stores each rank's flat buckets as they are, without the order of their "
    "parameters. The fix saves that in one small file for each model-parallel shard.",
    upstream="Present in 0.21.0.",
    shown_by="test_the_map_places_each_master_on_its_weight",
    needs=("foreign-shard-unnoticed",),
    edits=(
        Edit.of(
            _noting_groups("self.model_param_group_index_map"),
            _noting_groups("_"),  # As radixark's fork has it.
            unless=NO_BUCKET_FORMAT,
        ),
        Edit.of(
            After(
                distributed_optimizer("sharded_state_dict"),
                anchor="state_dict['param_state_sharding_type'] = sharding_type",
                code="note_buckets(self, state_dict, model_sharded_state_dict)",
                uses=("storage.resharding.live_maps.note_buckets",),
            ),
            unless=NO_BUCKET_FORMAT,
        ),
        Edit.of(
            Before(
                SAVE,
                anchor=SPLIT,
                code="attach_maps(sharded_state_dict, checkpoint_dir)",
                uses=("storage.resharding.saving.attach_maps",),
            ),
            unless=NO_BUCKET_FORMAT,
        ),
    ),
)
