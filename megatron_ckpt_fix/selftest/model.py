"""Megatron's own GPT, small, in its own data-parallel wrapper."""

import copy
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from .scenarios import Scenario

SEQUENCE = 17  # Odd, so that the buffers need padding between parameters.


def precision_options(scenario: Scenario) -> dict[str, Any]:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return {
        "bf16": scenario.precision == "bf16",
        "fp16": scenario.precision == "fp16",
        "params_dtype": dtype[scenario.precision],
    }


def build_model(scenario: Scenario, chunk: int = 0) -> tuple[Any, Any]:
    """The bare model, and the wrapped one. With virtual stages, it is one of this rank's chunks."""
    precision = precision_options(scenario)
    shape = scenario.shape
    normalization = "RMSNorm" if shape.qwen else "LayerNorm"
    experts = (scenario.expert_count or 2 * scenario.dp) if scenario.experts else None
    gated = shape.gated or shape.qwen
    late, half = scenario.late_experts, shape.layers // 2
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.ffn,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_size,
        normalization=normalization,
        qk_layernorm=shape.qwen,
        gated_linear_unit=gated,
        activation_func=torch.nn.functional.silu if gated else torch.nn.functional.gelu,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        tensor_model_parallel_size=scenario.tp,
        pipeline_model_parallel_size=scenario.pp,
        virtual_pipeline_model_parallel_size=scenario.virtual,
        context_parallel_size=scenario.cp,
        sequence_parallel=scenario.sequence_parallel,
        batch_p2p_comm=not scenario.virtual,  # A batch would mix up the two directions.
        pipeline_dtype=precision["params_dtype"],
        num_moe_experts=experts,
        moe_layer_freq=[int(n >= half) for n in range(shape.layers)] if late else 1,
        # Layers share one key otherwise, which cannot hold the optimizer state of only some.
        hetereogenous_dist_checkpoint=scenario.trained in ("early", "late"),
        expert_model_parallel_size=scenario.ep,
        expert_tensor_parallel_size=scenario.expert_tp,
        add_bias_linear=not (experts or shape.qwen),
        finalize_model_grads_func=finalize_model_grads,
        **precision,
    )
    stage = {"vp_stage": chunk} if scenario.virtual else {}
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=shape.qwen, normalization=normalization)
    if late or divides_sequences(scenario):
        spec = get_gpt_decoder_block_spec(config, False, normalization, **stage)
    if divides_sequences(scenario):
        _do_without_kernels(spec)
    is_last_chunk = chunk + 1 == (scenario.virtual or 1)
    gpt = GPTModel(
        config,
        spec,
        scenario.padded_vocabulary,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage() and chunk == 0,
        post_process=parallel_state.is_pipeline_last_stage() and is_last_chunk,
        position_embedding_type="rope" if shape.rotary else "learned_absolute",
        share_embeddings_and_output_weights=scenario.tied,
        **stage,
    )
    gpt.model_type = ModelType.encoder_or_decoder
    gpt.cuda(torch.cuda.current_device())
    wrapped = gpt if scenario.precision == "fp32" else Float16Module(config, gpt)
    _make_special(gpt, scenario.special)
    if scenario.trained:
        _train_only(gpt, scenario.trained)
    for param in gpt.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(param)
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=scenario.distributed,
        num_distributed_optimizer_instances=scenario.instances,
        grad_reduce_in_fp32=True,
        bucket_size=scenario.bucket_size,
        overlap_grad_reduce=scenario.overlap or scenario.bucket_size is not None,
        overlap_param_gather=scenario.overlap,
    )
    return gpt, DistributedDataParallel(config, ddp, wrapped, disable_bucketing=chunk > 0)


def divides_sequences(scenario: Scenario) -> bool:
    return scenario.sequence_parallel or scenario.cp > 1


def _do_without_kernels(block: Any) -> None:
    """Megatron's own layers for a divided sequence need Apex or Transformer Engine."""
    block.layer_norm = _SequenceParallelNorm
    for layer in block.layer_specs:
        parts = layer.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = _SequenceParallelNorm
        attention = parts.self_attention.submodules
        attention.core_attention = _LocalAttention
        if attention.q_layernorm not in (None, IdentityOp):
            attention.q_layernorm = attention.k_layernorm = _SequenceParallelNorm


class _SequenceParallelNorm:
    """torch's norm, marked so that Megatron sums its gradients over the sequence's parts."""

    def __new__(cls, config: Any, **options: Any) -> Any:
        norm = WrappedTorchNorm(_changed(config, sequence_parallel=False), **options)
        for param in norm.parameters():
            param.sequence_parallel = config.sequence_parallel
        return norm


class _LocalAttention:
    """It sees only this context-parallel rank's tokens, which changes no parameter's layout."""

    def __new__(cls, config: Any, **options: Any) -> Any:
        return DotProductAttention(_changed(config, context_parallel_size=1), **options)


def _changed(config: Any, **changes: Any) -> Any:
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed


def _make_special(gpt: Any, kind: str) -> None:
    for layer in gpt.decoder.layers:
        norm = layer.input_layernorm
        if kind == "frozen":
            layer.self_attention.linear_proj.requires_grad_(False)
        elif kind == "unused":
            norm.spare = torch.nn.Parameter(torch.rand_like(norm.weight))
        elif kind == "fp32":
            norm.float()
            norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            norm.register_forward_hook(lambda _, __, output: output.to(gpt.config.params_dtype))


def _train_only(gpt: Any, kind: str) -> None:
    """`early` and `late` are the halves of the layers, which two pipeline stages divide."""
    trained = set()
    for layer in gpt.decoder.layers:
        half = "late" if 2 * layer.layer_number > gpt.config.num_layers else "early"
        for name, param in layer.named_parameters():
            if kind in (half, "experts" if ".experts." in name else "dense"):
                trained.add(param)
    for param in set(gpt.parameters()) - trained:
        param.requires_grad_(False)
    # As libraries for LoRA do. Older schedules fail on a stage whose output needs no gradient.
    gpt.register_forward_hook(lambda _, __, output: output.requires_grad_())
