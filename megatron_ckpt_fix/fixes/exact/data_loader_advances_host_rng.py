from ...engine.fix import Edit, Fix, Marker, Place, Replace

_START = "return RerunDataIterator(iter(dataloader))"


def _edit(iterators: str, samplers: str, resumed: str) -> Edit:
    return Edit.of(
        Replace(
            Place(iterators, "build_train_valid_test_data_iterators"),
            anchor=_START,
            code=f"""
                # iter() draws a seed, and a restored random state is past that draw already.
                with torch.random.fork_rng(devices=[], enabled={resumed}):
                    {_START}
            """,
        ),
        unless=Marker(
            Place(samplers, "build_pretraining_data_loader"), "loader_generator = torch.Generator()"
        ),
    )


FIX = Fix(
    name="data-loader-advances-host-rng",
    title="Keep the restored CPU RNG state when the data loaders start",
    symptom="In Megatron-LM and Megatron-Bridge, torch's CPU random number generator silently "
    "gives different numbers after a resume than in an uninterrupted run.",
    cause="The data loaders are started after the RNG state is restored, and each one draws a seed "
    "from that generator when it starts.",
    upstream="Repaired in Megatron-LM 0.20.1 and Megatron-Bridge 0.8.0.",
    reports=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/5257",),
    shown_by="test_the_data_loader_fix_is_needed",
    edits=(
        _edit(
            "megatron.training.training",
            "megatron.training.datasets.data_samplers",
            resumed='getattr(args, "iteration", 0) > 0',
        ),
        _edit(
            "megatron.bridge.data.loaders",
            "megatron.bridge.data.samplers",
            resumed="train_state.step > 0",
        ),
    ),
)
