"""ms-swift's save and load of Megatron checkpoints, with the patches that its import makes."""

from argparse import Namespace

import small_gpt
import stand_ins
import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import unwrap_model

stand_ins.show_device_to("swift")
stand_ins.replace("transformers", "modelscope", "mcore_bridge", "json_repair", "tqdm", "pandas")
stand_ins.replace("peft", "datasets")
stand_ins.replace("swift.model", "swift.tuners", "swift.megatron.utils.convert_utils")

import mcore_bridge
import transformers.utils

mcore_bridge.unwrap_model = unwrap_model
transformers.utils.is_torch_npu_available = lambda: False
transformers.utils.is_torch_musa_available = lambda: False

from swift.megatron.utils import megatron_lm_utils as swift
from swift.megatron.utils import patch_torch_dist_shard
from torch.distributed.checkpoint import FileSystemReader

assert FileSystemReader.read_data._swift_patched  # ms-swift only logs it if a patch fails.

STEP = "checkpoint-3"


class Adapted(MegatronModule):
    """LoRA under the names of PEFT, by which ms-swift tells the adapter from the base."""

    def __init__(self, linear):
        super().__init__(linear.config)
        outputs, inputs = linear.weight.shape
        self.base_layer = linear
        self.lora_A = torch.nn.ModuleDict({"default": torch.nn.Linear(inputs, 4, bias=False)})
        self.lora_B = torch.nn.ModuleDict({"default": torch.nn.Linear(4, outputs, bias=False)})

    def forward(self, hidden):
        output, bias = self.base_layer(hidden)
        return output + self.lora_B.default(self.lora_A.default(hidden)), bias


def add_lora(gpt):
    gpt.requires_grad_(False)
    for layer in gpt.decoder.layers:
        layer.self_attention.linear_proj = Adapted(layer.self_attention.linear_proj)


class Trainer:
    def __init__(self, seed, load, base=None, lora=False, async_save=False, fully=False, **options):
        self.job = job = small_gpt.new_job(seed, add_lora if lora else None, **options)
        self.optimizer, self.lora = job.optimizer, lora
        self.state = [job.model], job.optimizer, job.scheduler
        resumed = load and str(load / STEP)
        self.args = args = Namespace(
            tuner_type="lora" if lora else "full",
            mcore_model=base if lora else resumed or base,
            mcore_adapter=resumed if lora else None,
            finetune=not load,
            async_save=async_save,
            tensor_model_parallel_size=job.scenario.tp,
            pipeline_model_parallel_size=job.scenario.pp,
            use_distributed_optimizer=True,
            bf16=True,
            fp16=False,
            no_save_optim=False,
            no_save_rng=False,
            no_load_optim=False,
            no_load_rng=False,
            data_parallel_random_init=False,
            dist_ckpt_save_pre_mcore_014=False,
            dist_ckpt_optim_fully_reshardable=fully,
            distrib_optim_fully_reshardable_mem_efficient=False,
        )
        for source in ("mcore_model", "mcore_adapter"):
            if getattr(args, source):
                swift.load_mcore_checkpoint(args, *self.state, load_arg=source)

    def train(self, step):
        swift.maybe_finalize_async_save(self.args)
        return small_gpt.train(self.job, step)

    def save(self, folder):
        swift.save_mcore_checkpoint(
            self.args, *self.state, 3, str(folder / STEP), peft_format=self.lora
        )

    def export(self, folder):
        patch_torch_dist_shard(2)
        self.args.no_save_optim = self.args.no_save_rng = True
        swift.save_mcore_checkpoint(self.args, [self.job.model], output_dir=str(folder))

    def finish(self):
        swift.maybe_finalize_async_save(self.args, blocking=True, terminate=True)
