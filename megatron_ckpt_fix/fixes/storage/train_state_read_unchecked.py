from ...engine.fix import Edit, Fix, Marker, Place, ReplaceEvery


def _reading(package: str, loader: str, argument: str) -> Edit:
    place = Place(f"{package}.utils.checkpoint_utils", "read_train_state")
    changes = (
        ReplaceEvery(
            place,
            anchor=f"state_dict = {loader}(train_state_filename, map_location='cpu'{keyword})",
            code=f"state_dict = read_train_state_file(train_state_filename{argument})",
            uses=("storage.single_files.read_train_state_file",),
        )
        for keyword in ("", ", weights_only=...")
    )
    return Edit(tuple(changes), (Marker.lacks(place),))


FIX = Fix(
    name="train-state-read-unchecked",
    title="Verify checksums when loading train_state.pt",
    symptom="A `train_state.pt` with a flipped bit loads silently, and the job resumes at the "
    "wrong step or the wrong position in the data.",
    cause="`torch.load` does not check the CRC-32 that `torch.save` stores with each tensor.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_the_train_state_is_checked",
    edits=tuple(
        _reading(package, loader, argument)
        for package in ("megatron.training", "megatron.bridge.training")
        for loader, argument in (("torch.load", ""), ("msc.torch.load", ", msc.torch.load"))
    ),
)
