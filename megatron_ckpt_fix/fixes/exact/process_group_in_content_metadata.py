from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import COMMON_STRATEGY

_STRIP = "common_state_dict = without_process_groups(common_state_dict)"
_USES = ("exact.process_groups.without_process_groups",)

FIX = Fix(
    name="process-group-in-content-metadata",
    title="Remove process groups from the common state before saving",
    symptom="A save dies with `TypeError: cannot pickle 'torch._C._distributed_c10d.ProcessGroup' "
    "object`, often only from the second save on.",
    cause="`sharded_state_dict` adds a process group to the caller's metadata. The save removes "
    "it under one key only, and only when it validates.",
    upstream="Present in 0.21.0. In 0.15.3, only for groups that the caller adds.",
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
