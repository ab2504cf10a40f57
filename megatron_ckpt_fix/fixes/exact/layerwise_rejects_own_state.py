from ...engine.fix import After, Edit, Fix, Marker, Place

_LOAD = Place(
    "megatron.core.optimizer.layer_wise_optimizer", "LayerWiseDistributedOptimizer.load_state_dict"
)

FIX = Fix(
    name="layerwise-rejects-own-state",
    title="Let the layer-wise optimizer load its own state dict",
    symptom="With layer-wise Muon, loading the optimizer's own `state_dict()` fails with "
    "`AttributeError: 'list' object has no attribute 'values'`.",
    cause="The optimizer's `state_dict` returns a list, but its `load_state_dict` expects the dict "
    "that the sharded formats use.",
    upstream="Present in 0.21.0. Repaired on the `dev` branch by "
    "https://github.com/NVIDIA/Megatron-LM/pull/6073.",
    shown_by="test_the_layerwise_optimizer_loads_its_own_state",
    edits=(
        Edit(
            changes=(
                After(
                    _LOAD,
                    anchor="wrapped_state_dict = state_dict",
                    code="""
                        if isinstance(state_dict, list):
                            wrapped_state_dict = dict(enumerate(state_dict))
                    """,
                ),
            ),
            unless=(
                Marker(_LOAD, "wrapped_state_dict = ... if isinstance(state_dict, list) else ..."),
                Marker.lacks(_LOAD),
            ),
        ),
    ),
)
