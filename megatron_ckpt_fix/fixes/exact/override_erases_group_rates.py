from ...engine.fix import Before, Edit, Fix, Marker, Place
from .._places import LM

_LOAD = Place(LM, "load_checkpoint")
_GROUPS = "for param_group in optimizer.param_groups: ..."

FIX = Fix(
    name="override-erases-group-rates",
    title="Keep each group's learning rate when the scheduler is overridden",
    symptom="In Megatron-LM, a resume with `--override-opt-param-scheduler` silently trains every "
    "parameter group at `--lr`, even the groups that should use `--decoupled-lr`.",
    cause="After the load, `load_checkpoint` writes the base learning rate into each group that is "
    "not marked `is_decoupled_lr`, and no group has that mark any more.",
    upstream="Present from 0.20.1 to 0.21.0.",
    reports=("https://github.com/NVIDIA/Megatron-LM/issues/7173",),
    shown_by="test_an_override_keeps_a_decoupled_rate",
    needs=("lr-change-on-resume",),
    edits=(
        Edit.of(
            Before(
                _LOAD,
                anchor="if param_group.get('is_decoupled_lr', False): ...",
                code="""
                    if getattr(optimizer, "keeps_configured_rates", False):
                        break  # The load has left each group its own bounds.
                """,
                inside=_GROUPS,
            ),
            unless=Marker(_LOAD, "param_group['max_lr'] = max_lr", absent=True),
        ),
    ),
)
