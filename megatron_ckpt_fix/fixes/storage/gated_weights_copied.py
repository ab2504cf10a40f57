from ...engine.fix import Before, Edit, Fix, Place

FIX = Fix(
    name="gated-weights-copied",
    title="Join the halves of a gated weight without a copy",
    symptom="A load of a model with gated (SwiGLU) layers needs a second copy of those weights, "
    "and may log `CUDA OutOfMemoryError encountered during tensors merging`.",
    cause="The two halves are loaded in place, and then joined by `torch.cat`, although they "
    "still lie side by side.",
    upstream="Present in 0.21.0.",
    shown_by="test_gated_weights_are_joined_without_a_copy",
    edits=(
        Edit.of(
            *(
                Before(
                    place,
                    anchor="return torch.cat(sub_state_dict)",
                    code="""
                        joined = as_one_view(sub_state_dict)
                        if joined is not None:
                            return joined
                    """,
                    uses=("storage.speed.joined_views.as_one_view",),
                )
                for place in (
                    Place("megatron.core.transformer.mlp", "apply_swiglu_sharded_factory"),
                    Place("megatron.core.transformer.utils", "cat_with_oom_fallback"),
                )
            )
        ),
    ),
)
