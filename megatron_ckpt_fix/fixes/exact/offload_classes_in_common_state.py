from ...engine.fix import After, Edit, Fix, Marker, Replace
from .._places import COMMON_READERS, distributed_optimizer

_USES = ("exact.optimizer_classes.optimizer_classes_allowed",)


def _allowing(loads: list[str], repaired: tuple[Marker, ...] = ()) -> Edit:
    """`{}` in a load stands for `weights_only`, which forks spell out, or switch off."""
    sites = [(place, load) for place in COMMON_READERS for load in loads]
    changes = (
        Replace(place, anchor, f"with optimizer_classes_allowed():\n    {anchor}", _USES)
        for place, load in sites
        for anchor in (load.format(""), load.format(", weights_only=True"))
    )
    unless = [Marker(place, load.format(", weights_only=False")) for place, load in sites]
    return Edit(tuple(changes), (*unless, *repaired))


_LOAD = "return {}.load(load_path, map_location='cpu'{{}})"
_ONE_LOADER = tuple(
    Marker(COMMON_READERS[0], _LOAD.format("maybe_msc.torch").format(keyword))
    for keyword in ("", ", weights_only=...")
)

FIX = Fix(
    name="offload-classes-in-common-state",
    title="Let CPU offload checkpoints load with weights_only=True",
    symptom="With CPU offload, a load fails with `UnpicklingError: Weights only load failed` and "
    "`Unsupported global: GLOBAL torch.optim.adamw.AdamW`.",
    cause="`HybridDeviceOptimizer` keeps its CPU and GPU optimizer classes in every parameter "
    "group. The groups are saved in a file that is read with `weights_only=True`, which rejects "
    "those classes.",
    upstream="Present in 0.21.0 for older checkpoints and the legacy format. From 0.19.2, new "
    "distributed checkpoints do load, because their common (non-sharded) state is unpickled "
    "without restriction.",
    reports=("https://github.com/NVIDIA-NeMo/RL/issues/1553",),
    shown_by="offload-fully",
    edits=(
        # New checkpoints name no class, so that any tool can read them.
        Edit.of(
            After(
                distributed_optimizer("state_dict"),
                anchor='del param_group["params"]',
                code="""
                    # Classes cannot be loaded with weights_only=True, and nothing reads these.
                    param_group.pop("cpu_optimizer_cls", None)
                    param_group.pop("gpu_optimizer_cls", None)
                """,
            )
        ),
        _allowing([_LOAD.format("torch"), _LOAD.format("maybe_msc.torch")]),
        # Later releases read object stores and local files with one statement.
        _allowing([_LOAD.format("msc.torch")], repaired=_ONE_LOADER),
    ),
)
