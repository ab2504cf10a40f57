from ...engine.fix import After, Edit, Fix, Place
from .._places import BRIDGE, LM


def _saving(place: Place, anchor: str, arguments: str) -> Edit:
    code = f"guarded_call = announce_save({arguments})"
    return Edit.of(After(place, anchor, code, ("guard.loop_hooks.announce_save",)))


def _loading(place: Place, anchor: str, options: str) -> Edit:
    code = f"guarded_call = announce_load({options}, optimizer, opt_param_scheduler)"
    return Edit.of(After(place, anchor, code, ("guard.loop_hooks.announce_load",)))


FIX = Fix(
    name="guard-settings",
    title="Check that a job resumes with the settings that it saved with",
    symptom="In Megatron-LM and Megatron-Bridge, a resume with another RoPE base or epsilon is "
    "another run, and a new Adam beta is ignored. Neither gets a warning.",
    cause="Megatron-LM compares only a few options with the saved ones, and the saved parameter "
    "groups replace the job's own. The fix shows the guard the options at each save and load.",
    upstream="Release 0.21.0 has no such check.",
    shown_by="test_a_changed_setting_is_named_with_both_values",
    needs=("guard",),
    edits=(
        _saving(Place(LM, "save_checkpoint"), "args = get_args()", "args, iteration"),
        _loading(Place(LM, "load_checkpoint"), "args = get_args()", "args"),
        _saving(Place(BRIDGE, "save_checkpoint"), "cfg = state.cfg", "cfg, state.train_state.step"),
        _loading(Place(BRIDGE, "_load_checkpoint_from_path"), "cfg = state.cfg", "cfg"),
    ),
)
