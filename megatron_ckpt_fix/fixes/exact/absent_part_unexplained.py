import re

from ...engine.fix import After, Before, Change, Edit, Fix, Marker, Place
from .._places import BRIDGE, LM

_LM, _BRIDGE = Place(LM, "load_checkpoint"), Place(BRIDGE, "_load_checkpoint_from_path")
_TEMPLATE_FOLLOWS = "optim_sd_kwargs = dict(metadata=sharded_sd_metadata, is_loading=True)"
_NO_STREAMS = "Unable to load rng state from checkpoint {}. Specify "
_HELPER = r"\b(?:refuse|require|check|with|warn|explained|completed)_\w+(?=\()"


def _at(kind: type[Change], place: Place, anchor: str, *codes: str) -> Edit:
    """Releases name their options differently. The first code whose names are bound is taken."""
    uses = (f"exact.absent_parts.{re.findall(_HELPER, codes[0])[0]}",)
    edit = Edit.of(*(kind(place, anchor, code, uses) for code in codes))
    # Each edit stands alone, and a tree without its statement does not have that fault.
    return edit._replace(unless=(Marker(place, anchor, absent=True),))


def _printing(text: str) -> str:
    return f"print_rank_0({text!r}.format(checkpoint_name))"


def _in_both(place: Place, streams_message: str) -> tuple[Edit, ...]:
    return (
        _at(
            After,
            place,
            "if sharded_sd_metadata is None:\n"
            "    sharded_sd_metadata = {'distrib_optim_sharding_type': ...}",
            """
                if ckpt_type != CheckpointType.LOCAL:
                    sharded_sd_metadata = with_stored_format(
                        sharded_sd_metadata, state_dict, checkpoint_name
                    )
            """,
        ),
        _at(Before, place, "raise e", "refuse_absent_optimizer(checkpoint_name)"),
        _at(
            Before,
            place,
            _printing(_NO_STREAMS + streams_message),
            "refuse_absent_streams(checkpoint_name, state_dict)",
        ),
    )


def _train_state(module: str, first: str) -> Edit:
    place = Place(module, "TrainState.load_state_dict")
    anchor = f"self.{first} = state_dict['step'].item()"
    edit = _at(Before, place, anchor, "state_dict = completed_train_state(state_dict)")
    return edit._replace(unless=(*edit.unless, Marker.lacks(place)))


def _no_loader_state(where: str) -> Edit:
    place = Place(BRIDGE, "maybe_load_dataloader_state")
    anchor = f"print_rank_0(f'no dataloader state {where}; dataloader starts from the beginning')"
    return _at(After, place, anchor, "warn_of_unsaved_loader(dataloader_load_path, iteration)")


_IN_MEGATRON_LM = (
    *_in_both(
        _LM,
        "--no-load-rng or --finetune to prevent attempting to load the rng state, exiting ...",
    ),
    _at(
        Before,
        _LM,
        _TEMPLATE_FOLLOWS,
        """
            if gen_sd_optim is not None and load_rng and not saved.save_rng:
                warn_of_unsaved_streams(checkpoint_name)
        """,
        """
            if gen_sd_optim is not None and not args.no_load_rng:
                if getattr(ckpt_args, "no_save_rng", False):
                    warn_of_unsaved_streams(checkpoint_name)
        """,
    ),
    _at(
        Before,
        _LM,
        _printing(
            "A metadata file exists but unable to load iteration from checkpoint {}, exiting"
        ),
        "refuse_absent_iteration(checkpoint_name)",
    ),
    _at(
        Before,
        Place(LM, "check_checkpoint_args"),
        "checkpoint_value = getattr(checkpoint_args, ckpt_arg_name)",
        "require_argument(checkpoint_args, ckpt_arg_name)",
    ),
    _at(
        Before,
        _LM,
        "if len(ddp_model) == 1: ...",
        "check_chunks(state_dict, len(ddp_model), checkpoint_name)",
    ),
    _at(
        Before,
        _LM,
        "optim_checkpoint_name = get_distributed_optimizer_checkpoint_name(model_checkpoint_name)",
        "require_parameter_file(state_dict, checkpoint_name)",
    ),
    _at(
        Before,
        _LM,
        "rng_state = rng_state[mpu.get_data_parallel_rank()]",
        "require_entry_for_each(rng_state, mpu.get_data_parallel_world_size())",
    ),
    _at(
        Before,
        _LM,
        "rng_state = rng_state[dp_rank]",
        "require_entry_for_each(rng_state, (dp_group or mpu.get_data_parallel_group()).size())",
    ),
    _at(
        After,
        _LM,
        "load_return = module.load_state_dict(state_dict, strict=False)",
        """
            if ckpt_type == CheckpointType.LEGACY:
                warn_of_unloaded_weights(module, state_dict, checkpoint_name)
        """,
    ),
    _train_state("megatron.training.state", "iteration"),
)

_IN_BRIDGE = (
    *_in_both(
        _BRIDGE, "load_rng=False or finetune=True to prevent attempting to load the rng state."
    ),
    _at(
        After,
        _BRIDGE,
        "if file_exists(run_config_filename):\n    ...\nelse:\n    print_rank_0(...)\n"
        "    run_config = _extract_megatron_lm_args_from_state_dict(state_dict)",
        "run_config = explained_config(run_config, checkpoint_name)",
    ),
    _at(
        Before,
        Place(BRIDGE, "_extract_megatron_lm_args_from_state_dict"),
        "raise RuntimeError(...)",
        "refuse_absent_config()",
    ),
    _at(
        Before,
        _BRIDGE,
        _TEMPLATE_FOLLOWS,
        """
            if gen_sd_optim is not None and cfg.checkpoint.load_rng:
                if not run_config["checkpoint"].get("save_rng", True):
                    warn_of_unsaved_streams(checkpoint_name)
        """,
    ),
    _at(
        After,
        _BRIDGE,
        "print_rank_0('Optimizer state was not saved in the torch-dist checkpoint; "
        "using a fresh optimizer')",
        """
            if optimizer is not None:
                warn_of_unsaved_optimizer(checkpoint_name)
        """,
    ),
    _at(
        After,
        _BRIDGE,
        "state.train_state = _get_train_state_from_state_dict(state_dict)",
        """
            if optimizer is not None and not release:
                warn_of_lost_position(state_dict, state.train_state.step)
        """,
    ),
    _at(
        Before,
        _BRIDGE,
        "rng_state = state_dict['rng_state'][pg_collection.dp.rank()] if ... else ...",
        """
            if cfg.rng.data_parallel_random_init:
                require_entry_for_each(state_dict["rng_state"], pg_collection.dp.size())
        """,
    ),
    _no_loader_state("under {dataloader_load_path}"),
    _no_loader_state("for iteration {iteration}"),
    _train_state("megatron.bridge.training.state", "step"),
)

FIX = Fix(
    name="absent-part-unexplained",
    title="Name the part that a training loop does not find in a checkpoint",
    symptom="In Megatron-LM and Megatron-Bridge, a checkpoint that was converted, or saved with "
    "other options, fails with a bare `KeyError`, such as `'optimizer'` or "
    "`'distrib_optim_sharding_type'`. One without its random state or its count of samples "
    "silently resumes as another run.",
    cause="The loaders take most parts of a checkpoint for granted, and pass over the others.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_part_that_was_not_saved_is_named",
    edits=(*_IN_MEGATRON_LM, *_IN_BRIDGE),
)
