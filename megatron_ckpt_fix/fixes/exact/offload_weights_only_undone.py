from ...engine.fix import Edit, Fix, Marker, Replace
from .._places import distributed_optimizer, hybrid_optimizer

FIX = Fix(
    name="offload-weights-only-undone",
    title="Refresh offloaded master weights after a weights-only load",
    symptom="With CPU offload, the first update after a weights-only load silently puts weights "
    "back at their initial values. Without the precision-aware optimizer this affects all weights, "
    "and with it only the fp32 ones.",
    cause="`reload_model_params` refreshes only the fp32 copies that the offloading optimizer "
    "makes of 16-bit parameters. It misses Megatron's shards of the master weights, and the CPU "
    "copies of fp32 parameters.",
    upstream="Repaired in 0.21.0.",
    reports=("https://github.com/NVIDIA/Megatron-LM/pull/5071",),
    shown_by="offload-plain-weights",
    edits=(
        Edit.of(
            Replace(
                distributed_optimizer("_copy_model_params_to_main_params"),
                anchor="self.optimizer.update_fp32_param_by_new_param()",
                code="refresh_offloaded_copies(self)",
                uses=("exact.offload.refresh_offloaded_copies",),
            ),
            # This leaves the master shards stale, but comes with a ban on offloading those.
            unless=Marker(
                hybrid_optimizer("update_fp32_param_by_new_param"),
                "if inner_param is not param: inner_param.copy_(param)",
            ),
        ),
    ),
)
