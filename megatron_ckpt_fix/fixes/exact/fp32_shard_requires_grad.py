from ...engine.fix import After, Edit, Fix, Marker
from .._places import distributed_optimizer

_BUILD = distributed_optimizer("_build_model_and_main_param_groups")

FIX = Fix(
    name="fp32-shard-requires-grad",
    title="Detach the optimizer's shard of an fp32 parameter",
    symptom="If the model has an fp32 parameter, a load fails with `a view of a leaf Variable that "
    "requires grad is being used in an in-place operation`. With CPU offload, the error is `can't "
    "optimize a non-leaf Tensor`.",
    cause="The optimizer's shard of an fp32 parameter stays attached to autograd, and two of the "
    "load functions copy into it with autograd enabled.",
    upstream="Repaired in 0.20.1 by https://github.com/NVIDIA/Megatron-LM/pull/6982.",
    shown_by="fp32-params",
    edits=(
        Edit.of(
            After(
                _BUILD,
                anchor="shard_model_param = model_param.view(-1)[...]",
                code="shard_model_param = shard_model_param.detach()",
            ),
            unless=Marker(
                _BUILD,
                "shard_model_param = model_param.detach().view(-1)[...]",
                inside="if model_param.type() == 'torch.cuda.FloatTensor': ...",
            ),
        ),
    ),
)
