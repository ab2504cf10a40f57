"""The settings that a resume may change without a warning. Any other one is compared.

Each entry is a shell pattern for the name of an option of Megatron-LM, or of a field of a config.
"""

import fnmatch
import re


def _names(*groups: str) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(name) for name in " ".join(groups).split()))


_PATHS = """
    *_path *_paths *_dir *_dirs *_file *_filename *_filepath *_folder *_root *_url *_uri directory
    path_to_cache tokenizer_model tokenizer_metadata yaml_cfg hf_model_id hf_model_revision
    *trust_remote_code *_msc *_msc_* msc_*
"""
_LOGGING = """
    log_* *_log *_log_* *logging* *logger* *tensorboard* wandb_* mlflow_* comet_* otel_* app_tag_*
    *profil* record_* nvtx_* timers barrier_with_L1_time *straggler* flight_recorder_* memory_keys
    tensor_metrics moe_routing_trace_* throughput_* runtime_time_unit *filter_warnings dump_*
    modules_to_filter run_workload_inspector_server *run_name *run_id *job_name *job_id *exp_name
"""
_INTERVALS_AND_EVALUATION = """
    *_interval exit_* eval_* *_eval *_eval_* *validation* valid_* test_mode skip_train do_*
    inference_* *_inference_* flash_decode max_tokens_to_oom *prefill* rl_profile* rl_offload_*
"""
_CHECKPOINTING = """
    save save_* *_save *_save_* load load_* *_load *_load_* *ckpt* *checkpoint* finetune async_*
    non_persistent_* replication* verify_integrity most_recent_k distrib_optim_* moe_use_upcycling
    override_opt_param_scheduler restore_modelopt_state
"""
_LAYOUT = """
    *parallel_size *parallel_sizes *sequence_parallel *pipeline* *_per_vp_stage *world_size
    rank local_rank tensor_parallel_* expert_tensor_parallel_* *gtp_* tp_* cp_*
    use_tp_pp_dp_mapping *distributed_optimizer* *layer_wise_param_layout *fsdp* *hsdp *sharding_*
    hybrid_layer_pattern hybrid_override_pattern mtp_standalone variable_seq_lengths parallel_output
    *_cp_layout *_per_dp_cp_rank *_across_pp_ranks decrease_batch_size_if_needed
"""
# What scripts often add, for their launcher.
_LAUNCHING = """
    nnodes *num_nodes node_rank *_per_node master_addr rdzv_* *attempt* *restart* *requeue* slurm_*
    output out resume
"""
_COMMUNICATION_AND_MEMORY = """
    *overlap* *p2p* *bucket* align_* *nccl* *gloo* *sharp* distributed_* high_priority_* lazy_*
    *_all_gather_group* use_decentralized_pg disable_symmetric_registration *_num_sms *_port *host
    suggested_communication_unit_size external_gpu_device_mapping delay_wgrad_compute *recompute*
    distribute_saved_activations cpu_offloading* *activation_offload* offload_* *_offloading_*
    min_offloaded_tensor_size grad_buffer_offload pin_* empty_unused_memory_level manual_gc*
    *cuda_graph* *transpose_cache* clone_scatter_output_in_embedding moe_paged_stash* *_rng_tracker
"""
_FAULT_HANDLING = """
    inprocess_* ft_* *_ft_* adlr_* fault_* simulate* rerun_* error_injection_* check_* *_timeout*
    spiky_loss_factor
"""
_LOADING_OF_DATA = """
    *num_workers persistent_workers memmap_workers prefetch_factor multiprocessing_context mmap_*
    *_mmap *fast_cache_load num_dataset_builder_threads sequences_per_dataset token_dtype_code
    create_attention_mask* use_gigatoken
"""
# A load replaces what these have set up.
_INITIALISATION = """
    *init_method* perform_initialization use_cpu_initialization init_model_with_meta_device
    initial_loss_scale data_parallel_random_init moe_upcycling_granularity
"""
_SET_BY_MEGATRON = """
    _* iteration curr_iteration consumed_* skipped_train_samples num_floating_point_operations_*
    model_type modelopt_enabled to_test num_query_groups
"""
# The embedding's shape shows what came of these.
_VOCABULARY = "vocab_size padded_vocab_size make_vocab_size_divisible_by *pad_vocab*"
# The scheduler and the groups save these. A change is refused, overruled, or asked for.
_SCHEDULE = """
    lr min_lr decoupled_lr decoupled_min_lr lr_decay_* lr_warmup_fraction lr_warmup_iters
    lr_warmup_samples lr_warmup_steps weight_decay start_weight_decay end_weight_decay
    weight_decay_incr_style wd_incr_steps step_lr_rescale_* max_steps
"""

_HARMLESS = _names(
    _PATHS,
    _LOGGING,
    _INTERVALS_AND_EVALUATION,
    _CHECKPOINTING,
    _LAYOUT,
    _LAUNCHING,
    _COMMUNICATION_AND_MEMORY,
    _FAULT_HANDLING,
    _LOADING_OF_DATA,
    _INITIALISATION,
    _SET_BY_MEGATRON,
    _VOCABULARY,
    _SCHEDULE,
)
# These change the arithmetic, although a pattern above fits them.
_EXCEPT = _names("""
    *load_balanc* relative_attention_num_buckets *mem_eff_path *fsdp_*_dtype tp_only_amax_red
    rl_inference_logprobs_is_correction *_loss_alpha *_loss_coef* *_loss_weight
""")
# Whole sections of a config.
HARMLESS_SECTIONS = _names("""
    logger checkpoint profiling validation dist ft fault_tolerance *straggler rerun_state_machine
    tensor_inspect inprocess_restart comm_overlap env_vars inference _*
""")
# These choose the samples, so the samples are compared in their place.
OF_DATA_ORDER = _names("*seed split data_sharding dataloader_type")
OF_DATA = _names("""
    data_path train_data_path *data_args_path blend blend_per_split split_matrix mock mock_data
    dataset_root train_iters train_samples num_epochs max_train_samples mid_level_dataset_surplus
    phase_transition_iterations
""")
# The scheduler does not save these. They are harmless if the job overrides its schedule anyway.
OF_SCHEDULER = _names("lr_warmup_init lr_wsd_* wsd_*")
# It changes the rounding and the dropout. So does another layout, which often needs a new one.
WITH_THE_LAYOUT = _names("micro_batch_size")
# What a parameter group holds besides the optimizer's hyperparameters.
OF_GROUP = _names("""
    params step lr max_lr min_lr weight_decay is_* default_config fused foreach capturable
    differentiable offload_* overlap_* pin_* *_cls *_dtype
""")
# Text under such a name is never recorded, not even as a digest.
SECRET = _names("*key *keys *token *secret* *passw* *credential* *auth* *cookie*")


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.match(name)) and not _EXCEPT.match(name)
