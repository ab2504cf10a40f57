from ...engine.fix import Before, Edit, Fix, Marker, Place

_LOOKUP = Place(
    "megatron.core.dist_checkpointing.strategies.checkpointable",
    "LocalShardsContainer.__get_tensor_shard__",
)

FIX = Fix(
    name="shards-searched-one-by-one",
    title="Look up a rank's shards by their offsets",
    symptom="On all ranks but the first, the time of a save grows with the square of the rank's "
    "number of shards of one tensor, such as its experts' weights or its optimizer's buckets.",
    cause="The writer asks for each shard with its number among the shards of all ranks. That is "
    "not its number on this rank, so Megatron searches the rank's list from the start.",
    upstream="Present in 0.21.0.",
    shown_by="test_a_shard_is_found_without_a_search",
    edits=(
        Edit.of(
            Before(
                _LOOKUP,
                anchor="for shard in shards: ...",
                code="shards = likeliest_first(self, self._local_shards, index.offset)",
                uses=("storage.speed.shard_lookup.likeliest_first",),
                given="shards = self._local_shards",
            ),
            unless=Marker.lacks(_LOOKUP),
        ),
    ),
)
