"""Megatron's own GPT, small, in its own data-parallel wrapper."""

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
from megatron.core.transformer.module import Float16Module

from .scenarios import Scenario

SEQUENCE = 17  # Odd, so that the buffers need padding between parameters.


def precision_options(scenario: Scenario) -> dict[str, Any]:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return {
        "bf16": scenario.precision == "bf16",
        "fp16": scenario.precision == "fp16",
        "params_dtype": dtype[scenario.precision],
    }


def build_model(scenario: Scenario) -> tuple[Any, Any]:
    """The bare model, and the wrapped one."""
    precision = precision_options(scenario)
    shape = scenario.shape
    normalization = "RMSNorm" if shape.qwen else "LayerNorm"
    experts = 2 * scenario.dp if scenario.experts else None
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
        gated_linear_unit=shape.qwen,
        activation_func=torch.nn.functional.silu if shape.qwen else torch.nn.functional.gelu,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        tensor_model_parallel_size=scenario.tp,
        pipeline_model_parallel_size=scenario.pp,
        pipeline_dtype=precision["params_dtype"],
        num_moe_experts=experts,
        moe_layer_freq=[int(n >= half) for n in range(shape.layers)] if late else 1,
        # Layers share one key otherwise, which cannot hold the optimizer state of only some.
        hetereogenous_dist_checkpoint=scenario.trained in ("early", "late"),
        expert_model_parallel_size=scenario.ep,
        add_bias_linear=not (experts or shape.qwen),
        finalize_model_grads_func=finalize_model_grads,
        **precision,
    )
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=shape.qwen, normalization=normalization)
    gpt = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, normalization) if late else spec,
        shape.vocabulary,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope" if shape.rotary else "learned_absolute",
        share_embeddings_and_output_weights=scenario.tied,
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
        grad_reduce_in_fp32=True,
        bucket_size=scenario.bucket_size,
        overlap_grad_reduce=scenario.overlap or scenario.bucket_size is not None,
        overlap_param_gather=scenario.overlap,
    )
    return gpt, DistributedDataParallel(config, ddp, wrapped)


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
