from ...engine.fix import Before, Edit, Fix, Marker, Place, Replace
from .._places import LM, OPTIMIZER, distributed_optimizer

_USES = ("storage.single_files.read_torch_file",)
_LAYERWISE = Place(
    "megatron.core.optimizer.layer_wise_optimizer",
    "LayerWiseDistributedOptimizer.load_state_dict_from_file",
)


def _reading(place: Place, statement: str, stock: str, ours: str, inside: str = "") -> Edit:
    """Forks spell `weights_only` out, or switch it off."""
    anchors = (statement.format(f"torch.load({stock}{k})") for k in ("", ", weights_only=..."))
    code = statement.format(f"read_torch_file({ours})")
    return Edit(tuple(Replace(place, anchor, code, _USES, inside) for anchor in anchors))


def _optimizer_file(place: Place, statement: str) -> Edit:
    return _reading(place, statement, "filename", "filename, to_cpu=False")


def _model_file() -> Edit:
    """The load is reported where the tree tells it from a preview, by `rank0`."""
    plain = _reading(
        Place(LM, "_load_base_checkpoint"),
        "state_dict = {}",
        "checkpoint_name, map_location='cpu'",
        "checkpoint_name",
        inside="try: ...\nfinally: ...",
    ).changes
    code = "state_dict = read_legacy_checkpoint(checkpoint_name, rank0)"
    uses = ("storage.single_files.read_legacy_checkpoint",)
    return Edit.of(*(change._replace(code=code, uses=uses) for change in plain), *plain)


FIX = Fix(
    name="legacy-files-read-unchecked",
    title="Verify checksums when loading legacy torch checkpoints",
    symptom="In the legacy `torch` format, a file with flipped or zeroed bytes loads silently.",
    cause="`torch.load` does not check the CRC-32 that `torch.save` stores with each tensor.",
    upstream="Present in 0.21.0.",
    shown_by="test_a_damaged_legacy_checkpoint_ends_the_job_with_an_error",
    edits=(
        _optimizer_file(_LAYERWISE, "super().load_state_dict({})")._replace(
            unless=(Marker.lacks(_LAYERWISE),)
        ),
        _optimizer_file(Place(OPTIMIZER, "ChainedOptimizer.load_parameter_state"), "states = {}"),
        _optimizer_file(distributed_optimizer("load_parameter_state"), "state_dict = {}"),
        _model_file(),
        Edit.of(
            Before(
                Place(LM, "save_checkpoint"),
                anchor="torch.save(state_dict, checkpoint_name)",
                code="warn_of_untrusted_in_file(state_dict)",
                uses=("storage.unknown_names.warn_of_untrusted_in_file",),
            )
        ),
    ),
)
