from ...engine.fix import Before, Edit, Fix, Marker, Replace
from .._places import SETTER, hybrid_optimizer

_UPDATE = hybrid_optimizer("_update_fp32_params_by_new_state")
_INNER = "fp32_param = self.param_to_inner_param[param]"

FIX = Fix(
    name="offload-keyerror-without-precision-aware",
    title="Restore the CPU copies of offloaded fp32 parameters",
    symptom="When CPU offload is used with fp32 parameters, or without the precision-aware "
    "optimizer, a load fails with `KeyError: tensor([...])` or `KeyError: 'master_param'`, or the "
    "resumed run silently drifts.",
    cause="The loaded master weights are copied through `param_to_fp32_param`, a map that leaves "
    "out parameters that are fp32 already. So the CPU copies of those parameters never get the "
    "loaded values.",
    upstream="Repaired in 0.21.0, which forbids offload without the precision-aware optimizer. The "
    "first `KeyError` is described in https://github.com/NovaSky-AI/SkyRL/pull/1403.",
    shown_by="offload-plain-gathered",
    edits=(
        Edit(
            changes=(
                Replace(_UPDATE, "fp32_param = self.param_to_fp32_param[param]", _INNER),
                Replace(_UPDATE, "fp32_param = self.param_to_fp32_param.get(param)", _INNER),
            ),
            unless=(
                Marker(_UPDATE, "inner_param = self.param_to_inner_param[param]"),
                Marker(_UPDATE, "inner_param = self.param_to_inner_param.get(param, param)"),
            ),
        ),
        Edit.of(
            Before(
                SETTER,
                anchor="for key in dst_tensors: ...",
                code="""
                    # The gathered formats store an offloaded master weight once, as "param".
                    tensors = {"master_param": tensors["param"], **tensors}
                """,
            ),
            unless=Marker(SETTER, "source_key = 'param'"),
        ),
    ),
)
