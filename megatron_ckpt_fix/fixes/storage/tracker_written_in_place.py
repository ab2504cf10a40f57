from ...engine.fix import After, Before, Edit, Fix, Marker, Place, Replace
from .._places import BRIDGE, LM

_LM, _BRIDGE = Place(LM, "save_checkpoint"), Place(BRIDGE, "save_checkpoint")
_REPLACING, _SYNCING = "disk.durable.replacing", "disk.durable.make_durable"
_SYNC = "make_durable(checkpoint_name)"
_LM_SYNC = "make_durable(get_checkpoint_name(save_dir, iteration, release, return_base_dir=True))"


def _replacing(place: Place, write: str, file: str, first: str = "") -> Replace:
    """`{}` in the write stands for the file's name."""
    staged = write.format("temporary").replace("\n", "\n    ")
    code = f"with replacing({file}) as temporary:\n    {staged}"
    if first:
        return Replace(place, write.format(file), f"{first}\n{code}", (_REPLACING, _SYNCING))
    return Replace(place, write.format(file), code, (_REPLACING,))


def _tracker(place: Place, opener: str, text: str, first: str = "") -> Replace:
    write = f'with {opener}({{}}, "w") as f:\n    f.write({text})'
    return _replacing(place, write, "tracker_filename", first)


def _train_state(place: Place, unless: Marker | None = None) -> list[Edit]:
    own, latest = "train_state_local_filename", "train_state_global_filename"
    changes = (
        _replacing(place, "torch.save(train_state_dict, {})", own),
        _replacing(place, "msc.torch.save(train_state_dict, {})", own),
        _replacing(place, f"shutil.copy({own}, {{}})", latest, first=_SYNC),
        _replacing(place, "msc.torch.save(train_state_dict, {})", latest, first=_SYNC),
    )
    return [Edit.of(change, unless=unless) for change in changes]


def _lm_without(statement: str) -> Marker:
    return Marker(_LM, statement, absent=True)


_ITERATION = '"release" if release else str(iteration)'

FIX = Fix(
    name="tracker-written-in-place",
    title="Replace tracker files atomically once the checkpoint is on disk",
    symptom="After a kill, a power cut or a full disk, `latest_checkpointed_iteration.txt` is "
    "empty (`ERROR: Invalid metadata file`) or `latest_train_state.pt` is truncated. These tracker "
    "files may also point to a checkpoint that is not completely on disk.",
    cause="The training loops truncate and rewrite the tracker files in place, and do not sync the "
    "checkpoint to disk first. Up to 0.6.2, Megatron-Bridge also writes the checkpoint's "
    "`run_config.yaml` only after the tracker files.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0. The late `run_config.yaml` "
    "was repaired by https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5746.",
    shown_by="test_a_save_cut_off_at_its_trackers_resumes_exactly",
    edits=(
        Edit.of(After(_LM, "torch.save(state_dict, checkpoint_name)", _SYNC, (_SYNCING,))),
        Edit.of(
            *(_tracker(_LM, how, _ITERATION, _LM_SYNC) for how in ("open_file", "maybe_msc.open"))
        ),
        Edit.of(
            _tracker(_LM, "maybe_msc.open", "str(iteration)"),
            unless=_lm_without("def progress_finalize_fn(): ..."),
        ),
        *_train_state(_LM, _lm_without("train_state_global_filename = ...")),
        Edit.of(
            *(
                _replacing(_LM, f"run_config.to_yaml({{}}{more})", "run_config_filename")
                for more in ("", ", checkpoint=save_policy")
            ),
            unless=_lm_without("run_config_filename = ..."),
        ),
        *_train_state(_BRIDGE),
        *(
            Edit.of(*(_tracker(_BRIDGE, how, f"str({s})") for s in ("step", "train_state.step")))
            for how in ("open", "msc.open")
        ),
        Edit.of(_replacing(_BRIDGE, "cfg.to_yaml({})", "config_filename")),
        Edit.of(
            Before(
                _BRIDGE,
                anchor="train_state_dict['floating_point_operations_so_far'] = ...",
                inside="def train_state_finalize_fn() -> None: ...",
                code="""
                    # A load needs this once the trackers are written.
                    with replacing(config_filename) as early:
                        cfg.to_yaml(early)
                """,
                uses=(_REPLACING,),
            ),
            unless=Marker(
                _BRIDGE,
                "if ckpt_cfg.save_tokenizer_assets: ...\n"
                "if MultiStorageClientFeature.is_enabled(): ...",
            ),
        ),
    ),
)
