from ...engine.fix import After, Before, Edit, Fix, Marker, Place
from .._places import BRIDGE, LM, in_bridges_setup

_RECOVERING = "storage.loop_loads.recovery_for", "storage.loop_loads.this_call"
_CHOSEN = "storage.attempt.is_recovered", "storage.attempt.recovered_iteration"
_LM_LOAD, _BRIDGE_LOAD = Place(LM, "load_checkpoint"), Place(BRIDGE, "load_checkpoint")
_RESOLVER = Place(LM, "_resolve_load_iteration")  # From 0.21.0 on.
_BRIDGES_FOLDERS = "_get_global_non_persistent_checkpoint_dirs"  # From 0.6.2 on.
_CHOICE = "if non_persistent_iteration != -1: ..."


def _recovering(
    place: Place, anchor: str, load: str, options: str, finetune: str, *more: str
) -> Before:
    """The function runs once more inside the recovery, or twice if its first load fails."""
    more_lines = "\n            ".join(f"{argument}," for argument in more)
    code = f"""
        recovery = recovery_for(
            {load},
            {options},
            optimizer,
            {finetune},
            checkpointing_context,
            {more_lines}
        )
        if recovery:
            return recovery.load(this_call())
    """
    return Before(place, anchor, code, _RECOVERING)


def _in_bridge(*more: str) -> Before:
    options = "cfg.checkpoint"
    arguments = f"{options}.load", options, f"{options}.finetune", "reads_train_state=True", *more
    return _recovering(_BRIDGE_LOAD, f"load_dir = {options}.load", *arguments)


def _overruling(place: Place, anchor: str, home: str, result: str) -> Before:
    """For a function that would read a tracker, which may be garbled."""
    code = f"if is_recovered({home}):\n    return {result}"
    return Before(place, anchor, code, _CHOSEN if "recovered" in result else _CHOSEN[:1])


def _choosing(module: str, options: str, given: str = "") -> Before:
    code = f"""
        found = iteration, release, non_persistent_iteration, non_persistent_global_dir
        found = as_recovered(load_dir, found, {options}, checkpointing_context)
        iteration, release, non_persistent_iteration, non_persistent_global_dir = found
        check_choice(
            load_dir, found, {options}, get_checkpoint_name, rank0, is_bridge={module == BRIDGE}
        )
    """
    uses = "storage.attempt.as_recovered", "storage.loop_loads.check_choice"
    return Before(Place(module, "_load_base_checkpoint"), _CHOICE, code, uses, given=given)


def _no_fallback(place: Place) -> After:
    code = "if is_recovered(load_dir):\n    pretrained_dir = None"
    return After(place, "pretrained_dir = ...", code, _CHOSEN[:1])


def _loading(place: Place, flag: str, value: str) -> After:
    code = f"""
        if not {flag} and has_untracked_saves(cfg.checkpoint):
            {flag} = True
    """
    return After(place, f"{flag} = {value}", code, ("storage.loop_loads.has_untracked_saves",))


FIX = Fix(
    name="requeue-fails-again",
    title="Offer to resume from the newest whole ancestor of a damaged checkpoint",
    symptom="If the tracked checkpoint is damaged or gone, every requeue fails in the same way "
    "until somebody edits the tracker. Without a tracker, the job starts from scratch and saves "
    "over the run. This fix names the way back, and with `MEGATRON_CKPT_FIX_RECOVER=1` takes it.",
    cause="The training loops try only the checkpoint that their tracker names.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_damage_in_a_tensor_is_recovered_from",
    needs=("checkpoint-read-unchecked",),
    edits=(
        Edit.of(
            _recovering(
                _LM_LOAD,
                "requested_load_dir = ...",
                "checkpoint.load if load_dir is _UNSET else load_dir",
                *("checkpoint", "finetune", "reads_train_state=True"),
            ),
            _recovering(
                _LM_LOAD,
                "load_dir = getattr(args, load_arg)",
                *("getattr(args, load_arg)", "args", "args.finetune", "reads_train_state=False"),
            ),
        ),
        Edit.of(
            After(
                Place(LM, "load_args_from_checkpoint"),
                anchor="load_dir = getattr(args, load_arg)",
                code="""
                    if load_arg == "load" and reads_arguments_with_recovery(load_dir, args):
                        return read_arguments(this_call(), load_dir, args)
                """,
                uses=(
                    "storage.loop_loads.reads_arguments_with_recovery",
                    "storage.loop_loads.read_arguments",
                    "storage.loop_loads.this_call",
                ),
            )
        ),
        Edit.of(
            _overruling(
                Place(LM, "read_metadata"),
                "release = False",
                "os.path.dirname(tracker_filename)",
                "recovered_iteration(), False",
            )
        ),
        Edit.of(
            _overruling(
                _RESOLVER,
                "iteration, release = -1, False",
                "load_dir",
                "recovered_iteration(), False, load_dir",
            ),
            unless=Marker.never_mentions(LM, _RESOLVER.function),
        ),
        Edit.of(_choosing(LM, "checkpoint", given="checkpoint = ..."), _choosing(LM, "args")),
        Edit.of(_no_fallback(Place(LM, "resolve_checkpoint_load_dir")), _no_fallback(_LM_LOAD)),
        Edit.of(
            _in_bridge(f"non_persistent={_BRIDGES_FOLDERS}(cfg.checkpoint.load, cfg.checkpoint)"),
            _in_bridge(),
        ),
        Edit.of(
            _overruling(
                Place(BRIDGE, "_resolve_checkpoint_iteration"),
                "iteration, release = -1, False",
                "load_dir",
                "recovered_iteration(), False",
            )
        ),
        Edit.of(
            _overruling(
                Place(BRIDGE, "_get_non_persistent_iteration"),
                "train_state_filename = ...",
                "non_persistent_global_dir",
                "-1",
            )
        ),
        Edit.of(_choosing(BRIDGE, "ckpt_cfg")),
        Edit.of(_no_fallback(_BRIDGE_LOAD)),
        *in_bridges_setup(_loading),
    ),
)
