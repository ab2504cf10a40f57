from ...engine.fix import Before, Edit, Fix, Place
from .._places import (
    GROUPS_PAIRED_IN_ORDER,
    distributed_optimizer,
    float16_optimizer,
    fp32_optimizer,
)

_COMPLETE, _MOVE = "exact.group_settings.complete_groups", "exact.group_settings.move_step"


def _distributed(anchor: str, given: str = "") -> Before:
    code = 'complete_groups(self.optimizer, state_dict["optimizer"])'
    return Before(distributed_optimizer("load_state_dict"), anchor, code, (_COMPLETE,), given=given)


def _plain(place: Place, state: str) -> Edit:
    code = f"""
        complete_groups(self.optimizer, {state})
        move_step(self.optimizer, {state})
    """
    anchor = f"if 'common_step' in {state}['state']: ..."
    return Edit.of(Before(place, anchor, code, (_COMPLETE, _MOVE)))


FIX = Fix(
    name="saved-group-lacks-key",
    title="Complete saved parameter groups from the job's own",
    symptom="A checkpoint from another release, framework or implementation of Adam fails to load "
    "with `Key lr_mult (or pre_lr_mult) not found in param_group` or a `KeyError` on a tuple. Or "
    "it loads, and the first step fails with a `KeyError` such as `'bias_correction'`. A decoupled "
    "learning rate that was saved before 0.16.1 is silently lost.",
    cause="Saved groups are found by keys that change between releases. They then replace the "
    "job's groups, so a key that they lack is gone. torch's Adam and the fused ones also keep "
    "their step in different places.",
    upstream="Present in 0.21.0. From 0.19.2 a missing key counts as `None`, which matches no "
    "group that has the key.",
    shown_by="test_a_group_that_lacks_a_key_resumes_exactly",
    reports=("https://github.com/modelscope/ms-swift/pull/9517",),
    edits=(
        Edit.of(
            _distributed("def make_needed_groups(param_group): ..."),
            _distributed("def make_needed_groups(param_group: ...) -> ...: ..."),
            _distributed("inner_state_dict = self.optimizer.state_dict()", GROUPS_PAIRED_IN_ORDER),
        ),
        _plain(float16_optimizer("load_state_dict"), "state_dict[optimizer_key]"),
        _plain(fp32_optimizer("load_state_dict"), "state_dict"),
    ),
)
