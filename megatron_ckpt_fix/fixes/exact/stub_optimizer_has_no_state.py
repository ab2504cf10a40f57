from ...engine.fix import Before, Edit, Fix, Marker, Place
from .._places import OPTIMIZER, distributed_optimizer, float16_optimizer, fp32_optimizer

_SYNCHRONIZE = Place(OPTIMIZER, "ChainedOptimizer._synchronize_steps")
_IF_LOADING = "if is_loading: ..."
_IF_STUB = 'if getattr(optimizer, "is_stub_optimizer", False):'
_SKIP = f"{_IF_STUB}\n    continue"


def _returning(result: str, place: Place, *anchors: str) -> Edit:
    code = f"if self.optimizer is None:\n    return {result}".rstrip()
    uses = (f"exact.stubs.{result.partition('(')[0]}",) if "(" in result else ()
    return Edit.of(*(Before(place, anchor, code, uses) for anchor in anchors))


def _saving(place: Place, *anchors: str) -> Edit:
    return _returning("stub_state(self)", place, *anchors)


def _loading(place: Place, *anchors: str) -> Edit:
    return _returning("load_stub_state(self, state_dict)", place, *anchors)


def _skipping(*bodies: str) -> Edit:
    loop = "for param_group in optimizer.optimizer.param_groups:\n    "
    return Edit(
        changes=tuple(Before(_SYNCHRONIZE, loop + body, _SKIP) for body in bodies),
        unless=(
            Marker(_SYNCHRONIZE, "for param_group in optimizer.param_groups: ..."),
            Marker.lacks(_SYNCHRONIZE),
        ),
    )


FIX = Fix(
    name="stub-optimizer-has-no-state",
    title="Save and load a chain in which one optimizer has no parameters",
    symptom="If only the experts are trained, as with LoRA on them, a save fails with "
    "`AttributeError: 'NoneType' object has no attribute 'state_dict'` or `'param_groups'`.",
    cause="The optimizer of the dense parameters is then a stub, with no torch optimizer inside. "
    "The chain asks it for its state all the same. The fix stores what a stub does have: its loss "
    "scale, which is the one that the whole chain uses.",
    upstream="Present in 0.21.0.",
    reports=("https://github.com/radixark/miles/pull/2516",),
    shown_by="only-experts",
    edits=(
        _saving(
            distributed_optimizer("state_dict"), "inner_state_dict = self.optimizer.state_dict()"
        ),
        _saving(distributed_optimizer("sharded_state_dict"), "if sharding_type is not None: ..."),
        _loading(
            distributed_optimizer("load_state_dict"),
            "if self.ddp_config.use_megatron_fsdp: ...",
            "if len(self.optimizer.state) == 0:\n"
            "    if isinstance(self.optimizer, HybridDeviceOptimizer): ...",
        ),
        _returning(
            "",
            distributed_optimizer("save_parameter_state"),
            "state_dict = self.get_parameter_state_dp_zero()",
        ),
        Edit.of(
            Before(
                Place(OPTIMIZER, "ChainedOptimizer.save_parameter_state"),
                anchor="if hasattr(optimizer, 'get_parameter_state_dp_zero'): ...",
                code=f"{_IF_STUB}\n    states.append(None)\n    continue",
            )
        ),
        Edit.of(
            Before(
                Place(OPTIMIZER, "ChainedOptimizer.load_parameter_state"),
                anchor="if not hasattr(optimizer, 'load_parameter_state_from_dp_zero'): ...",
                code=_SKIP,
            )
        ),
        _saving(float16_optimizer("state_dict"), _IF_LOADING),
        _saving(float16_optimizer("sharded_state_dict"), _IF_LOADING),
        _loading(float16_optimizer("load_state_dict"), "optimizer_key = 'optimizer'"),
        _saving(fp32_optimizer("state_dict"), "return self.optimizer.state_dict()"),
        _saving(fp32_optimizer("sharded_state_dict"), _IF_LOADING),
        _loading(fp32_optimizer("load_state_dict"), "if 'common_step' in state_dict['state']: ..."),
        _skipping("if ...: steps.append(...)"),
        _skipping("if ...: param_group['step'] = step", "param_group['step'] = step"),
    ),
)
