from ...engine.fix import Edit, Fix, Marker, Place, Replace
from .._places import TORCH_STRATEGY

_DIRECTLY = ("storage.speed.direct_writes.writing_directly",)
_RESILIENCY = Place(
    "nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async",
    "FileSystemWriterAsync._write_bucket_to_storage",
)
_BINDING = "write_fn = partial(_write_item, *transform_list)"

FIX = Fix(
    name="shards-written-slowly",
    title="Write the archives of plain tensors without torch.save",
    symptom="A save takes far more CPU time than writing its bytes does, above all with many "
    "small shards.",
    cause="Each shard goes through `torch.save`, which defines classes, pickles the same header "
    "again, writes the archive in about forty pieces, and uses a slow CRC-32.",
    upstream="Present in 0.21.0, and in nvidia-resiliency-ext 0.6.0 to 0.7.1.",
    shown_by="test_plain_shards_are_written_without_torch_save",
    edits=(
        Edit.of(
            Replace(
                Place(
                    "megatron.core.dist_checkpointing.strategies.filesystem_async",
                    "FileSystemWriterAsync.write_preloaded_data",
                ),
                anchor="""
                    for write_item, tensor in tensor_data:
                        assert tensor.is_cpu
                        local_results.append(
                            _write_item(
                                *transform_list, stream, tensor, write_item, storage_key,
                                **extra_kwargs
                            )
                        )
                """,
                code="""
                    write_shard = writing_directly(_write_item)
                    for write_item, tensor in tensor_data:
                        assert tensor.is_cpu
                        arguments = *transform_list, stream, tensor, write_item, storage_key
                        local_results.append(write_shard(*arguments, **extra_kwargs))
                """,
                uses=_DIRECTLY,
            ),
            Replace(
                Place(TORCH_STRATEGY, "_get_filesystem_writer"),
                anchor="return FileSystemWriter(checkpoint_dir, thread_count=thread_count)",
                code="""
                    writer_class = direct_if_torchs(FileSystemWriter)
                    return writer_class(checkpoint_dir, thread_count=thread_count)
                """,
                uses=("storage.speed.direct_writes.direct_if_torchs",),
            ),
        ),
        Edit(
            (
                Replace(
                    _RESILIENCY,
                    anchor=_BINDING,
                    code="write_fn = partial(writing_directly(_write_item), *transform_list)",
                    uses=_DIRECTLY,
                ),
            ),
            # Another version of that package keeps its own pace.
            unless=(Marker.lacks(_RESILIENCY), Marker(_RESILIENCY, _BINDING, absent=True)),
        ),
    ),
)
