from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import COMMON_STRATEGY

_STRIP = "common_state_dict = without_process_groups(common_state_dict)"
_USES = ("exact.process_groups.without_process_groups",)

FIX = Fix(
    name="process-group-in-content-metadata",
    title="Remove process groups from the common state before saving",
    symptom="A save fails with `TypeError: cannot pickle 'torch._C._distributed_c10d.ProcessGroup' "
    "object`, often only from the second save on.",
    cause="`sharded_state_dict` adds a process group to the metadata dict that the caller passes "
    "in. The save removes it only if that dict is stored under one particular key, and only when "
    "validation is on.",
    upstream="Present in 0.21.0. In 0.15.3, it affects only process groups that the caller adds.",
    shown_by="shared-metadata",
    edits=(
        Edit.of(
            After(
                Place("megatron.core.dist_checkpointing.state_dict_utils", "save_preprocess"),
                anchor="sharded_part, common_state_dict = extract_sharded_base(...)",
                code=_STRIP,
                uses=_USES,
            )
        ),
        Edit(
            tuple(
                Before(
                    Place(COMMON_STRATEGY, function),
                    anchor="if torch.distributed.get_rank() == 0: ...",
                    code=_STRIP,
                    uses=_USES,
                )
                for function in ("save_common", "TorchCommonSaveStrategy.save_common")
            )
        ),
    ),
)
