from ...engine.fix import Before, Edit, Fix, Marker, Place

_SYNC = Place("megatron.bridge.training.optim", "sync_hybrid_device_optimizer_fp32_master_copies")
_SETUP = Place("megatron.bridge.training.setup", "setup")

FIX = Fix(
    name="bridge-rounds-offload-masters",
    title="Keep the restored master weights when Bridge resumes",
    symptom="With CPU offload, Megatron-Bridge silently resumes with master weights that are "
    "rounded to bf16.",
    cause="After every load, Bridge rebuilds the fp32 master weights from the model's weights. "
    "That is meant for a weights-only load. In a full resume it discards the master weights that "
    "were just restored.",
    upstream="Present in Megatron-Bridge 0.6.2, and repaired in 0.8.0. Introduced by "
    "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4082.",
    shown_by="test_the_rounding_fix_is_needed",
    edits=(
        Edit(
            changes=(
                Before(
                    _SYNC,
                    anchor="for model_group, shard_main_group in ...: ...",
                    code="""
                        # Optimizer state was loaded, and the true masters with it.
                        if any(inner.state.values()):
                            return False
                    """,
                ),
            ),
            unless=(
                Marker(_SYNC, "if getattr(inner, 'state', None): ..."),
                Marker(_SETUP, "sync_hybrid_device_optimizer_fp32_master_copies(...)", absent=True),
            ),
        ),
    ),
)
