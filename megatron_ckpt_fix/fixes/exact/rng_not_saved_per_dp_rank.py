from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import BRIDGE, LM


def _saving(module: str, call: str, group: str) -> After:
    return After(
        Place(module, "save_checkpoint"),
        anchor=f"rng_state = {call}",
        code=f"add_rank_streams(rng_state, {group})",
        uses=("exact.rank_streams.add_rank_streams",),
    )


def _loading(place: Place, group: str) -> Before:
    return Before(
        place,
        anchor="random.setstate(rng_state['random_rng_state'])",
        code=f"""
            rng_state = own_rank_streams(
                rng_state,
                state_dict["rng_state"],
                load_kwargs.get("sharded_state_dict"),
                {group},
            )
        """,
        uses=("exact.rank_streams.own_rank_streams",),
    )


_LM_CALL = "get_rng_state(..., ..., ..., dp_cp_group=..., dp_group=..., key_prefix=...)"
_BRIDGE_CALL = (
    "get_rng_state(data_parallel_random_init=..., ckpt_format=..., pg_collection=..., "
    "module_name=...)"
)

FIX = Fix(
    name="rng-not-saved-per-dp-rank",
    title="Save and restore the RNG state of every data-parallel rank",
    symptom="In Megatron-LM and Megatron-Bridge, every data-parallel rank silently resumes with "
    "the first rank's RNG state.",
    cause="The training loops save one RNG state for each pipeline-parallel and tensor-parallel "
    "rank, and treat the data-parallel ranks as replicas. But their states differ if they have "
    "drawn different amounts of random numbers, or if expert parallelism gives them different "
    "seeds.",
    upstream="Repaired for `torch_dist` in Megatron-LM 0.20.1, by "
    "https://github.com/NVIDIA/Megatron-LM/pull/6858, and in Megatron-Bridge 0.8.0. Present in "
    "0.21.0 for the other formats.",
    shown_by="test_each_rank_gets_its_own_random_streams",
    edits=(
        Edit.of(_saving(LM, _LM_CALL, "dp_cp_group"), _saving(LM, "...", "None")),
        Edit.of(_loading(Place(LM, "load_checkpoint"), "None")),
        Edit.of(
            _saving(BRIDGE, _BRIDGE_CALL, "pg_collection.dp_cp"),
            _saving(BRIDGE, "...", "pg_collection.dp_cp"),
        ),
        Edit.of(_loading(Place(BRIDGE, "_load_checkpoint_from_path"), "pg_collection.dp_cp")),
    ),
)
