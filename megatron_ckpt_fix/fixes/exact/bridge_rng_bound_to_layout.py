from ...engine.fix import After, Edit, Fix, Marker, Place
from .._places import BRIDGE

_LOAD = Place(BRIDGE, "_load_checkpoint_from_path")

FIX = Fix(
    name="bridge-rng-bound-to-layout",
    title="Leave out random state that was saved on other data-parallel ranks",
    symptom="In Megatron-Bridge, a resume fails on a missing key `rng_state/shard_...` if expert "
    "parallelism is turned on or off, or if it is on and the data-parallel size changes.",
    cause="With expert parallelism, the random state has a shard for each data-parallel rank. But "
    "Bridge leaves it out of a load only if the tensor- or pipeline-parallel size has changed.",
    upstream="Repaired in Megatron-Bridge 0.8.0.",
    shown_by="test_expert_parallelism_ends_without_the_random_state",
    edits=(
        Edit.of(
            After(
                _LOAD,
                anchor="sharded_sd_metadata = dist_checkpointing.load_content_metadata("
                "preloaded_state_dict=state_dict)",
                code="""
                    if random_state_is_of_other_ranks(
                        gen_sd_rng_state, run_config["model"], checkpoint_name
                    ):
                        gen_sd_rng_state, ignore_rng_state = None, True
                """,
                uses=("exact.object_grids.random_state_is_of_other_ranks",),
            ),
            unless=Marker(_LOAD, "gen_sd_rng_state = _align_rng_state_sharded_metadata(..., ...)"),
        ),
    ),
)
