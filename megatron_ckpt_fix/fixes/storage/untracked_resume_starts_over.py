from ...engine.fix import After, Edit, Fix, Place
from .._places import BRIDGE, LM, in_bridges_setup

_USES = ("storage.chosen_step.resumes_without_tracker",)
_LOCALLY = ("storage.chosen_step.resumes_locally",)


def _no_fallback(place: Place, options: str) -> After:
    code = f"""
        if pretrained_dir is not None and resumes_without_tracker(load_dir, {options}):
            pretrained_dir = None
    """
    return After(place, "pretrained_dir = ...", code, _USES)


def _local(module: str, options: str) -> After:
    code = f"""
        if pretrained_dir and resumes_locally(load_dir, {options}, checkpointing_context):
            pretrained_dir = None
    """
    return After(Place(module, "load_checkpoint"), "pretrained_dir = ...", code, _LOCALLY)


def _loading(place: Place, flag: str, value: str) -> After:
    code = f"""
        if not {flag}:
            {flag} = resumes_without_tracker(cfg.checkpoint.load, cfg.checkpoint)
    """
    return After(place, f"{flag} = {value}", code, _USES)


FIX = Fix(
    name="untracked-resume-starts-over",
    title="Resume from a non-persistent or requested checkpoint before the first tracker exists",
    symptom="A job starts again from its pretrained checkpoint, or Megatron-Bridge from scratch, "
    "although there is a non-persistent checkpoint, or the load folder holds the step that "
    "`ckpt_step` asks for.",
    cause="The loops decide whether there is anything to resume by the tracker of the persistent "
    "checkpoints alone.",
    upstream="Present in Megatron-LM 0.21.0. Megatron-Bridge finds a global non-persistent "
    "checkpoint from 0.6.2 on, but 0.8.0 still overlooks a local one, and the step.",
    shown_by="test_a_run_without_a_tracker_does_not_start_over",
    reports=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4900",),
    needs=("ckpt-step-overruled",),
    edits=(
        Edit.of(
            _no_fallback(Place(LM, "resolve_checkpoint_load_dir"), "checkpoint"),
            _no_fallback(Place(LM, "load_checkpoint"), "args"),
        ),
        Edit.of(_no_fallback(Place(BRIDGE, "load_checkpoint"), "cfg.checkpoint")),
        Edit.of(
            After(
                Place(LM, "load_checkpoint"),
                anchor="load_dir, loading_pretrained_checkpoint = ...",
                code="""
                    if loading_pretrained_checkpoint and resumes_locally(
                        requested_load_dir, checkpoint, checkpointing_context
                    ):
                        load_dir, loading_pretrained_checkpoint = requested_load_dir, False
                """,
                uses=_LOCALLY,
            ),
            _local(LM, "args"),
        ),
        Edit.of(_local(BRIDGE, "cfg.checkpoint")),
        *in_bridges_setup(_loading),
    ),
)
