from ...engine.fix import Before, Edit, Fix, Marker, Place, Replace
from .._places import COMMON_AS_SHARD, COMMON_WRITES, FINALISE, FINALISER, SAVE
from ._workers import watching_the_worker

_STRATEGIES = "megatron.core.dist_checkpointing.strategies"
_PROCESSES, _THREADS = (
    Place(f"{_STRATEGIES}.filesystem_async", f"FileSystemWriterAsync.write_preloaded_data_{kind}")
    for kind in ("multiproc", "multithread")
)
_GATHERER = Place(f"{_STRATEGIES}.state_dict_saver", "save_state_dict_async_finalize")
_RETRIEVE = "write_results = storage_writer.retrieve_write_results()"
_ON_RANK_0 = "if torch.distributed.get_rank() == 0:\n    "
_SAVE_CONFIG = """save_config(
        CheckpointingConfig(sharded_strategy.backend, sharded_strategy.version),
        checkpoint_dir,
    )"""


AT_ONCE, BY_THE_COMMIT = "failing_together()", "failing_by_the_commit(checkpoint_dir)"
_HOMES = {AT_ONCE: "collectives", BY_THE_COMMIT: "joint_save"}


def _within(context: str, statement: str) -> Replace:
    code = f"with {context}:\n    " + statement.replace("\n", "\n    ")
    return Replace(SAVE, statement, code, (f"{_HOMES[context]}.{context.partition('(')[0]}",))


def _failing_by_the_commit(*statements: str, unless: tuple[Marker, ...] = ()) -> Edit:
    changes = tuple(_within(BY_THE_COMMIT, statement) for statement in statements)
    return Edit(changes, unless, tuple(_within(AT_ONCE, statement) for statement in statements))


FIX = Fix(
    name="failed-writer-hangs",
    title="Raise on every rank when a checkpoint writer fails",
    symptom="A save hangs after a writer process has died, or after a write error on one rank, "
    "such as `No space left on device`.",
    cause="The ranks wait for their writer processes without checking that they are alive. Also, "
    "several writes can raise an error on one rank while the other ranks wait in a collective.",
    upstream="Partly present in 0.21.0, which leaves background writing to nvidia-resiliency-ext. "
    "The hang after a persistent worker dies is reported in "
    "https://github.com/NVIDIA/Megatron-LM/issues/6970.",
    shown_by="test_faults.py",
    edits=(
        Edit.of(
            Replace(
                _PROCESSES,
                anchor="count_queue.join()",
                code="local_results_queue = collect_from_writers(p_list, local_results_queue)",
                uses=("storage.writers.collect_from_writers",),
            ),
            unless=Marker.lacks(_PROCESSES),
        ),
        Edit.of(
            Before(
                _THREADS,
                anchor="check_local_output(local_results_or_exc, local_proc_idx)",
                code="""
                    if isinstance(local_results_or_exc, Exception):
                        write_results_or_exc = local_results_or_exc
                        break
                """,
            ),
            unless=Marker.lacks(_THREADS),
        ),
        *watching_the_worker(f"{_STRATEGIES}.async_utils", ("", "_persistent_")),
        Edit.of(
            Replace(
                FINALISER,
                anchor=FINALISE,
                code=f"with index_failing_together(writer):\n    {FINALISE}",
                uses=("storage.writers.index_failing_together",),
            ),
            unless=Marker(FINALISER, "save_state_dict_async_finalize(pending_save)"),
        ),
        _failing_by_the_commit(*COMMON_WRITES, unless=(Marker(SAVE, COMMON_AS_SHARD),)),
        Edit.of(
            _within(AT_ONCE, _ON_RANK_0 + "save_integrity_manifest(checkpoint_dir)"),
            unless=Marker(SAVE, "def integrity_finalize_fn(): ...", absent=True),
        ),
        _failing_by_the_commit(_ON_RANK_0 + _SAVE_CONFIG),
        Edit(
            (
                Replace(
                    _GATHERER,
                    anchor=_RETRIEVE,
                    code=f"with failing_together(dist_wrapper.group):\n    {_RETRIEVE}",
                    uses=("collectives.failing_together",),
                ),
            ),
            unless=(
                Marker(_GATHERER, "if failures_occurred: raise CheckpointException(..., ...)"),
                Marker.lacks(_GATHERER),
            ),
        ),
    ),
)
