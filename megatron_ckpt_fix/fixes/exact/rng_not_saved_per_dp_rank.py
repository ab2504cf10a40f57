from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import BRIDGE, LM

_LM_CALL = "get_rng_state(..., ..., ..., dp_cp_group=..., dp_group=..., key_prefix=...)"
_BRIDGE_CALL = (
    "get_rng_state(data_parallel_random_init=..., ckpt_format=..., pg_collection=..., "
    "module_name=...)"
)


def _keeping(module: str, groups_by_call: dict[str, str]) -> Edit:
    def calling(helper: str) -> tuple[After, ...]:
        return tuple(
            After(
                Place(module, "save_checkpoint"),
                anchor=f"rng_state = {call}",
                code=f"{helper}(rng_state, {group})",
                uses=(f"exact.rank_streams.{helper}",),
            )
            for call, group in groups_by_call.items()
        )

    return Edit(calling("keep_rank_streams"), former=calling("add_rank_streams"))


def _restoring(place: Place, group: str) -> Edit:
    def passing(last: str) -> Before:
        return Before(
            place,
            anchor="random.setstate(rng_state['random_rng_state'])",
            code=f"""
                rng_state = own_rank_streams(
                    rng_state,
                    state_dict["rng_state"],
                    load_kwargs.get("sharded_state_dict"),
                    {last},
                )
            """,
            uses=("exact.rank_streams.own_rank_streams",),
        )

    return Edit((passing(f"{group}, state_dict"),), former=(passing(group),))


def _in_shards(load: Place) -> tuple[Edit, ...]:
    remembering = "if checkpointing_context is not None: checkpointing_context['{0}'] = {0}"
    changes = (
        Before(
            Place(load.module, "save_checkpoint"),
            anchor=remembering.format("save_strategy"),
            code="add_own_streams(state_dict)",
            uses=("exact.stream_shards.add_own_streams",),
        ),
        After(
            load,
            anchor="with contextlib.ExitStack() as stack: ...",
            code='request_own_streams(load_kwargs["sharded_state_dict"], state_dict)',
            uses=("exact.stream_shards.request_own_streams",),
        ),
        Before(
            Place(load.module, "_load_global_dist_base_checkpoint"),
            anchor=remembering.format("load_strategy"),
            code="keep_own_streams_unshared(load_strategy, sharded_state_dict)",
            uses=("exact.stream_shards.keep_own_streams_unshared",),
        ),
    )
    return tuple(map(Edit.of, changes))


_LM_LOAD = Place(LM, "load_checkpoint")
_BRIDGE_LOAD = Place(BRIDGE, "_load_checkpoint_from_path")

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
        _keeping(LM, {_LM_CALL: "dp_cp_group", "...": "None"}),
        _restoring(_LM_LOAD, "None"),
        *_in_shards(_LM_LOAD),
        _keeping(BRIDGE, dict.fromkeys((_BRIDGE_CALL, "..."), "pg_collection.dp_cp")),
        _restoring(_BRIDGE_LOAD, "pg_collection.dp_cp"),
        *_in_shards(_BRIDGE_LOAD),
    ),
)
