from ...engine.fix import After, Before, Edit, Fix, Place, Replace

_MANAGERS = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers"
_LOAD = Place(f"{_MANAGERS}.base_manager", "BaseCheckpointManager.load")
_SAVE = Place(_LOAD.module, "BaseCheckpointManager.save")


def _failing_together(statement: str) -> Edit:
    code = f"with local_load_failing_together(self):\n    {statement}"
    uses = ("storage.local_files.local_load_failing_together",)
    return Edit.of(Replace(_LOAD, statement, code, uses))


FIX = Fix(
    name="local-checkpoint-read-unchecked",
    title="Verify checksums when loading local checkpoints",
    symptom="A local non-persistent checkpoint with flipped or zeroed bytes loads silently. If a "
    "file is truncated, only the rank that reads it fails.",
    cause="nvidia-resiliency-ext reads each file with `torch.load`, which does not check the "
    "CRC-32 that `torch.save` stores with each tensor. The ranks do not share their errors.",
    upstream="Present in nvidia-resiliency-ext 0.6.0 to 0.7.1.",
    shown_by="test_a_damaged_local_file_is_refused_on_every_rank",
    edits=(
        Edit.of(
            Replace(
                Place(f"{_MANAGERS}.local_manager", "LocalCheckpointManager._load"),
                anchor="return torch.load(local_ckpt_path, weights_only=False)",
                code="return read_local_file(local_ckpt_path)",
                uses=("storage.local_files.read_local_file",),
            )
        ),
        _failing_together("my_data = {k: self._load_fn(k) for k in plan.required_ids()}"),
        _failing_together("return self._load_fn(ckpt_id), ckpt_id"),
        Edit.of(
            Before(
                _SAVE,
                anchor="if self.repl_strategy: ...",
                code='save_timer = Timer("save", "local")',
                uses=("report.Timer",),
            )
        ),
        Edit.of(
            After(
                _SAVE,
                anchor="if validated_latest_iteration == iteration: ...",
                code="report_local(save_timer, self, iteration, asynchronous=is_async)",
                uses=("storage.local_files.report_local",),
            )
        ),
    ),
)
