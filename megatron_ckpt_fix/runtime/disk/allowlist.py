"""The exact names that Megatron's checkpoints hold, beyond those that torch trusts itself."""

_BY_MODULE = {
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozenset int list object range set "
    "slice str tuple",
    "collections": "OrderedDict defaultdict deque",
    "copyreg": "__newobj_ex__ _reconstructor",
    "datetime": "timedelta",
    "_io": "BytesIO",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "signal": "Signals",
    "types": "SimpleNamespace",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "torch._C": "Generator",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo _StoragePrefix",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata "
    "MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.planner": "BytesIOWriteData SavePlan TensorWriteData WriteItem "
    "WriteItemType",
    "torch.distributed._shard.sharded_tensor.metadata": "MEM_FORMAT_ENCODING TensorProperties",
    "megatron.core.dist_checkpointing.exchange_utils": "ShardDistribution",
    "megatron.core.dist_checkpointing.mapping": "ShardedTensor",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "megatron.core.enums": "Fp4Recipe Fp8Recipe ModelType",
    "megatron.core.extensions.transformer_engine": "TEDelayedScaling",
    "megatron.core.inference.config": "AsyncScheduleMode CudaGraphSizingDistribution "
    "KVCacheManagementMode MediaCacheCoordinatorPolicy PrefixCachingCoordinatorPolicy "
    "PrefixCachingEvictionPolicy",
    "megatron.core.optimizer.optimizer_config": "OptimizerConfig",
    "megatron.core.rerun_state_machine": "Call Caller RerunDiagnostic RerunMode RerunState "
    "RerunValidationStatus",
    "megatron.core.transformer.enums": "AttnBackend AttnMaskType AttnType CudaGraphModule "
    "CudaGraphScope InferenceCudaGraphScope LayerType ModelType",
    "multistorageclient.pathlib": "MultiStoragePath",
    "transformer_engine.common.recipe": "CustomRecipe DelayedScaling Float8BlockScaling "
    "Float8CurrentScaling Format MMParams MXFP8BlockScaling NVFP4BlockScaling QParams "
    "_FormatHelper",
}
KNOWN = frozenset(f"{module}.{n}" for module, names in _BY_MODULE.items() for n in names.split())


# Each takes the bytes of a further pickle, in which a plain pickle holds a tensor's storage.
NESTING = ("torch.storage._load_from_bytes", "megatron.core.safe_globals.safe_load_from_bytes")

# A nested class, and in some Pythons an enum's member, is stored as a call to this. It never runs.
GETATTR = "builtins.getattr"

# A placeholder that is saved again names its class through this. It never runs either.
RESOLVE = "pkgutil.resolve_name"

# Its `qfactory` is a function of the user's choice.
CUSTOM_RECIPE = "transformer_engine.common.recipe.CustomRecipe"

_PYTHON_2 = {"unicode": "str", "long": "int", "xrange": "range"}


def dotted_name(module: str, name: str) -> str:
    """`torch.save` uses a protocol that spells some names as Python 2 did."""
    if module == "__builtin__":
        return f"builtins.{_PYTHON_2.get(name, name)}"
    return f"{'copyreg' if module == 'copy_reg' else module}.{name}"
