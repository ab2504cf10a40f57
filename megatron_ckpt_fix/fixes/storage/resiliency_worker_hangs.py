from ...engine.fix import Fix
from ._workers import watching_the_worker

FIX = Fix(
    name="resiliency-worker-hangs",
    title="Raise an error when the nvidia-resiliency-ext worker dies",
    symptom="An asynchronous save through nvidia-resiliency-ext never ends, or hangs the job, "
    "after its persistent worker has died.",
    cause="The training process polls the worker's queues without checking that the worker is "
    "alive.",
    upstream="Present in nvidia-resiliency-ext 0.6.0 to 0.7.1.",
    shown_by="test_faults.py",
    edits=watching_the_worker("nvidia_resiliency_ext.checkpointing.async_ckpt.core", ("",)),
)
