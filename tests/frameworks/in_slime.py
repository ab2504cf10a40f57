"""slime's argument parser and its training actor, on the Megatron-LM that slime has patched."""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import stand_ins
import torch
import torch.distributed as dist
from digests import fingerprint
from megatron.core.models.gpt import GPTModel

stand_ins.show_device_to("slime")
stand_ins.replace("regex", "six", "megatron.rl")
stand_ins.replace("megatron.core.transformer.custom_layers.batch_invariant_kernels")
importlib.import_module("megatron.training.training")
stand_ins.replace("ray", "sglang", "sglang_router", "torch_memory_saver", "transformers", "wandb")
stand_ins.replace("httpx", "requests", "aiohttp", "PIL", "pybase64", "blake3")
stand_ins.replace("xxhash", "zstandard", "tqdm")
sys.modules["pynvml"] = None

import ray
from slime.backends.megatron_utils import actor, model
from slime.backends.megatron_utils import arguments as megatron_arguments
from slime.utils import arguments, reloadable_process_group
from slime.utils.accelerator.torch_accelerator import TorchAccelerator

SAMPLES, LENGTH, RESPONSE = 4, 16, 8
FLAGS = f"""
    --debug-train-only --hf-checkpoint none --tokenizer-type NullTokenizer --vocab-size 127
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4 --seq-length 32
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --transformer-impl local --no-rope-fusion --no-masked-softmax-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion
    --accumulate-allreduce-grads-in-fp32 --lr 1e-2 --lr-decay-style constant --weight-decay 0.1
    --num-rollout 6 --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size {SAMPLES}
    --micro-batch-size 1 --data-pad-size-multiplier {LENGTH} --save-interval 3 --actor-num-nodes 1
"""


def stand_in_for_the_cluster():
    TorchAccelerator.current_device = lambda self: torch.cuda.current_device()
    TorchAccelerator.device = lambda self, index=None: torch.device("cpu")
    TorchAccelerator.mem_get_info = lambda self, device=None: torch.cuda.mem_get_info()
    torch._C._host_emptyCache = lambda: None
    # So that a sleeping actor destroys its process groups and makes new ones, as with NCCL.
    reloadable_process_group._uses_accelerator_backend = lambda backend: True
    join = dist.init_process_group
    dist.init_process_group = lambda **options: dist.is_initialized() or join(**options)

    ray.get = lambda value: value
    megatron_arguments._hf_validate_args = lambda *args: None
    for name in ("UpdateWeightFromDistributed", "UpdateWeightFromTensor", "train_metric_utils"):
        setattr(actor, name, mock.MagicMock())

    forward = GPTModel.forward

    def unpacked(self, input_ids, position_ids, attention_mask, packed_seq_params, **options):
        """Packed sequences need Transformer Engine, and a micro-batch is one sample anyway."""
        future = torch.ones(1, 1, input_ids.shape[1], input_ids.shape[1], dtype=torch.bool).triu(1)
        return forward(self, input_ids, position_ids, future, **options)

    GPTModel.forward = unpacked


def rollout(step, rank, ranks):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(127, (SAMPLES, LENGTH), generator=generator)
    own = list(range(rank, SAMPLES, ranks))
    return {
        "partition": own,
        "tokens": [tokens[sample] for sample in own],
        "rewards": [1.0 if sample % 3 else -1.0 for sample in own],
        "loss_masks": [torch.ones(RESPONSE) for _ in own],
        "rollout_log_probs": [torch.zeros(RESPONSE) for _ in own],
        "rollout_mask_sums": torch.full((len(own),), float(RESPONSE)),
        "response_lengths": [RESPONSE] * len(own),
        "total_lengths": [LENGTH] * SAMPLES,
        "micro_batch_indices": [[index] for index in range(len(own))],
        "num_microbatches": [len(own)],
        "global_batch_sizes": [SAMPLES],
    }


class Trainer:
    def __init__(self, seed, load, base=None, flags="", role="actor"):
        stand_in_for_the_cluster()
        ranks = os.environ["WORLD_SIZE"]
        sys.argv = ["train.py", *FLAGS.split(), *flags.split(), "--seed", str(seed)]
        sys.argv += ["--actor-num-gpus-per-node", ranks, "--num-gpus-per-node", ranks]
        sys.argv += ["--save", "not-known-yet"]
        sys.argv += ["--ref-load", base] if base else []
        sys.argv += ["--load", str(load)] if load else []
        self.args = args = arguments.parse_args()
        if not base:  # slime never starts from random weights, but its converter does.
            args.load = "nothing"
            model.load_checkpoint = lambda *args, **kwargs: (0, 0)
        self.actor = object.__new__(actor.MegatronTrainRayActor)  # Its `__init__` asks Ray.
        first = self.actor.init(args, role, args.use_kl_loss, args.use_opd)
        assert not load or first == 3
        self.optimizer = self.actor.optimizer

    def train(self, step):
        ranks = self.actor.train_parallel_config["dp_size"]
        boxes = [SimpleNamespace(inner=rollout(step, rank, ranks)) for rank in range(ranks)]
        self.actor.train(step - 1, boxes)
        return fingerprint(torch.nn.ModuleList(self.actor.model), self.optimizer, [])

    def save(self, folder):
        self.args.save = str(folder)
        self.actor.save_model(2, force_sync=True)

    def export(self, folder):
        self.args.save, self.args.no_save_optim = str(folder), True
        self.actor.save_model(1, force_sync=True)

    def finish(self):
        if self.args.offload_train:  # The launcher ends with a barrier.
            self.actor.wake_up()
