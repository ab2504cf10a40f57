from ...engine.fix import Before, Edit, Fix, Marker, Place
from .._places import TORCH_STRATEGY

_BUILD = """\
pyt_sh_ten = TorchShardedTensor._init_from_local_shards_and_global_metadata(
    local_shards, sharded_tensor_metadata=sharded_tensor_metadata, process_group=None
)"""
_DESCRIBE = "pyt_sh_ten.mcore_sh_ten = sh_ten.without_data()"
_RETURN = "return pyt_sh_ten"


def _returning_early(*notes: str, if_flattened: str = "") -> Before:
    """It repeats what the function does with its result, so that must be all that it does."""
    return Before(
        Place(TORCH_STRATEGY, "sharded_tensor_to_torch_sharded_tensor"),
        anchor="world_size = torch.distributed.get_world_size()",
        code="pyt_sh_ten = of_own_shards(local_shards, some_sh_ten, rank)\n"
        + "\n    ".join(["if pyt_sh_ten is not None:", *notes, _RETURN]),
        uses=("storage.speed.own_shards.of_own_shards",),
        given="\n".join([_BUILD, *notes, if_flattened, _RETURN]),
    )


FIX = Fix(
    name="placeholders-for-all-shards",
    title="Describe only a rank's own shards to torch",
    symptom="With many experts or layers, every rank spends seconds to minutes before a save or a "
    "load touches a file.",
    cause="Each rank builds a placeholder for every shard of every other rank, and torch compares "
    "them in pairs, twice, although they come from a regular grid.",
    upstream="Repaired in 0.20.1, which describes these tensors to torch in another way.",
    shown_by="test_a_rank_describes_only_its_own_shards",
    edits=(
        Edit.of(
            _returning_early(_DESCRIBE),
            _returning_early(  # Up to 0.15.3.
                _DESCRIBE,
                "pyt_sh_ten.mcore_metadata = {}",
                if_flattened="if has_flattened_range: ...",
            ),
            unless=Marker(
                Place(TORCH_STRATEGY, "mcore_to_pyt_state_dict"),
                "use_checkpointable_path = is_torch_min_version('2.6a0') and all("
                "sh_ten.flattened_range is None for sh_ten in sh_tens)",
            ),
        ),
    ),
)
