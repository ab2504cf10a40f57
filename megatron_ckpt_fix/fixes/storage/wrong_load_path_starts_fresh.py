from ...engine.fix import After, Edit, Fix, Place
from .._places import LM


def _warning(place: Place, anchor: str, load: str, options: str) -> After:
    code = f"""
        if not checkpoint_exists({load}):
            warn_of_fresh_start({load}, {options}.save, getattr({options}, "ckpt_step", None))
    """
    return After(place, anchor, code, ("storage.trackers.warn_of_fresh_start",))


_LOAD = Place(LM, "load_checkpoint")

FIX = Fix(
    name="wrong-load-path-starts-fresh",
    title="Warn when a wrong load path makes training start from scratch",
    symptom="With a mistyped load path, training starts from scratch. Megatron-Bridge does so "
    "silently.",
    cause="A load path without a tracker file, such as `latest_checkpointed_iteration.txt`, is "
    "treated as a first launch. Megatron-LM prints the same warning for a wrong path as for a real "
    "first launch.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_mistyped_path_warns",
    edits=(
        Edit.of(
            _warning(_LOAD, "requested_load_dir = ...", "requested_load_dir", "checkpoint"),
            _warning(_LOAD, "load_dir = getattr(args, load_arg)", "load_dir", "args"),
        ),
        Edit.of(
            _warning(
                Place("megatron.bridge.training.setup", "setup"),
                "barrier_and_log('after megatron is initialized')",
                "cfg.checkpoint.load",
                "cfg.checkpoint",
            )
        ),
    ),
)
