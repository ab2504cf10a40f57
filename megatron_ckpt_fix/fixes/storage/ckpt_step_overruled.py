from ...engine.fix import After, Before, Edit, Fix, Marker, Place
from .._places import BRIDGE, LM

_HELPERS = "storage.chosen_step"
_LM, _BRIDGE = Place(LM, "_load_base_checkpoint"), Place(BRIDGE, "_load_base_checkpoint")
_RESOLVER = Place(LM, "_resolve_load_iteration")  # From 0.21.0 on, the only one to read trackers.
_RESOLVES = "if ckpt_step: ..."
_STEP = 'getattr(args, "ckpt_step", None)'
_OVERRIDE = f"if {_STEP}: ..."
_CHOICE = "if non_persistent_iteration != -1: ..."


def _honouring(kind: type[Before | After], place: Place, anchor: str, step: str) -> Before | After:
    code = f"iteration, release = step_or_tracked({step}, load_dir, iteration, release)"
    return kind(place, anchor, code, (f"{_HELPERS}.step_or_tracked",))


def _before_the_resolver(kind: type[Before | After], function: str, anchor: str) -> Edit:
    change = _honouring(kind, Place(LM, function), anchor, _STEP)
    return Edit((change,), (Marker(_RESOLVER, _RESOLVES), Marker.never_mentions(LM, function)))


def _choosing(step: str, options: str, given: str = "") -> Before:
    code = f"""
        non_persistent_iteration = non_persistent_step(
            {step},
            non_persistent_iteration,
            load_dir,
            {options},
            checkpointing_context,
            tell=not rank0,
        )
    """
    return Before(_LM, _CHOICE, code, (f"{_HELPERS}.non_persistent_step",), given=given)


FIX = Fix(
    name="ckpt-step-overruled",
    title="Load the step that ckpt_step asks for",
    symptom="A job with `--ckpt-step` silently resumes from a newer non-persistent checkpoint. "
    "Megatron-LM also ignores the option if it is 0, or if the tracker says `release`. "
    "Megatron-Bridge refuses a step that exists only as a non-persistent checkpoint.",
    cause="The loops put the step in place of the tracker's iteration, and then still prefer a "
    "non-persistent checkpoint that is at least as new.",
    upstream="Present in Megatron-LM 0.21.0. Megatron-Bridge 0.8.0 no longer prefers the newer "
    "checkpoint, but still cannot be asked for a non-persistent one.",
    shown_by="test_the_step_asked_for_wins_over_a_newer_save",
    reports=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5260",),
    edits=(
        Edit.of(
            _honouring(After, _RESOLVER, _RESOLVES, "ckpt_step"),
            _honouring(After, _LM, _OVERRIDE, _STEP),
        ),
        _before_the_resolver(After, "get_load_checkpoint_path_by_args", _OVERRIDE),
        _before_the_resolver(
            Before,
            "load_checkpoint",
            "model_checkpoint_name = get_checkpoint_name(load_dir, iteration, release)",
        ),
        Edit.of(
            _choosing("checkpoint.ckpt_step", "checkpoint", given="checkpoint = ..."),
            _choosing(_STEP, "args"),
        ),
        Edit.of(
            Before(
                _BRIDGE,
                anchor="iteration, release = _resolve_checkpoint_iteration("
                "load_dir=load_dir, ckpt_step_override=...)",
                code="""
                    asked_step = None if ignore_ckpt_step else ckpt_cfg.ckpt_step
                    asked_folder = folder_of_non_persistent(
                        asked_step, load_dir, ckpt_cfg, checkpointing_context
                    )
                    # The next statement knows only persistent checkpoints.
                    ignore_ckpt_step = ignore_ckpt_step or asked_folder is not None
                """,
                uses=(f"{_HELPERS}.folder_of_non_persistent",),
            )
        ),
        Edit.of(
            Before(
                _BRIDGE,
                anchor=_CHOICE,
                code="""
                    if asked_folder is not None:
                        non_persistent_global_dir = asked_folder
                        non_persistent_iteration = iteration = asked_step
                    non_persistent_iteration = non_persistent_step(
                        asked_step,
                        non_persistent_iteration,
                        load_dir,
                        ckpt_cfg,
                        checkpointing_context,
                        tell=not rank0,
                    )
                """,
                uses=(f"{_HELPERS}.non_persistent_step",),
            )
        ),
    ),
)
