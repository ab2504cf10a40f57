from ...engine.fix import After, Before, Edit, Fix, Marker, Place, Replace
from .._places import BRIDGE, LM, LOAD, NO_BUCKET_FORMAT, TAKES_GROUP

_UNSHARDABLE = "... not in DistributedOptimizer.checkpoint_fully_reshardable_formats"
_STORED_FORMAT = 'sharded_sd_metadata["distrib_optim_sharding_type"]'
_REFUSES = "not supported for DistributedOptimizer with sharding type"


def _planning(group: str, given: str = "") -> Before:
    return Before(
        LOAD,
        anchor="sharded_state_dict, _ = extract_sharded_base(sharded_state_dict)",
        code=f"""
            mapped_load = MappedLoad(
                sharded_state_dict, checkpoint_dir, sharded_strategy, strict,
                validate_access_integrity{group},
            )
            sharded_state_dict = mapped_load.request
        """,
        uses=("storage.resharding.loading.MappedLoad",),
        given=given,
    )


def _allowing(place: Place, mismatch: str, format: str = _STORED_FORMAT) -> Replace:
    return Replace(
        place,
        anchor="raise RuntimeError(...)",
        inside=f"if {mismatch} and {_UNSHARDABLE}: ...",
        code=f"require_layout_map(\n    checkpoint_name, {format}, mismatch_msg\n)",
        uses=("storage.resharding.refusals.require_layout_map",),
    )


_IN_BRIDGE = Place(BRIDGE, "_load_checkpoint_from_path")

FIX = Fix(
    name="buckets-bound-to-layout",
    title="Load dp_reshardable state on any parallel layout",
    symptom="With `dp_reshardable`, the default format, a resume with another tensor-, pipeline- "
    "or expert-parallel size, or another bucket size, fails with a missing key, a shape mismatch "
    "or `(TP, PP) mismatch after resume`, whose advice does not help.",
    cause="A rank asks for the buckets that it has itself, and the checkpoint has those of the job "
    "that saved it. With the fix, each rank finds its parts through the saved map.",
    upstream="Present in 0.21.0. Only `fully_reshardable` loads on another layout.",
    shown_by="test_another_layout",
    needs=("buckets-unmapped", "checkpoint-read-unchecked", "chain-shaped-like-rank-0"),
    edits=(
        Edit.of(_planning(", process_group", TAKES_GROUP), _planning(""), unless=NO_BUCKET_FORMAT),
        Edit.of(
            Before(
                LOAD,
                anchor="if validate_access_integrity or "
                "StrictHandling.requires_global_app_metadata(strict): ...",
                code="ckpt_sharded_metadata = mapped_load.without_buckets(ckpt_sharded_metadata)",
            ),
            unless=NO_BUCKET_FORMAT,
        ),
        Edit.of(
            After(
                LOAD,
                anchor="merge(common_state_dict, loaded_state_dict)",
                code="merge(common_state_dict, mapped_load.read())",
            ),
            unless=NO_BUCKET_FORMAT,
        ),
        Edit.of(
            _allowing(Place(LM, "load_checkpoint"), "ckpt_tp_pp != run_tp_pp"),
            unless=Marker.never_mentions(LM, _REFUSES),
        ),
        Edit.of(
            _allowing(_IN_BRIDGE, "not tp_pp_match and has_tensor_sharded_state", "sharding_type"),
            _allowing(_IN_BRIDGE, "not tp_pp_match"),
            _allowing(_IN_BRIDGE, "ckpt_tp_pp != run_tp_pp"),
            unless=Marker.never_mentions(BRIDGE, _REFUSES),
        ),
    ),
)
