"""Small LoRA jobs, and what their steps hand to the FP8 GEMMs and save for backward."""

import contextlib
from unittest import mock

import peft
import torch
import transformers

from fp8inductor import ops
from fp8inductor.compat.dispatch import TorchDispatchMode
from fp8inductor.storage import freezing
from tests import models


def base(**settings):
    model = models.llama(initializer_range=0.1, **settings).bfloat16()
    model.enable_input_require_grads()  # so that the first block shares the others' graph
    return model


def experts(**settings):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    sizes |= models.SIZES | {"num_key_value_heads": 4, "use_cache": False} | settings
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).bfloat16()


def with_lora(model, targets=("v_proj", "up_proj"), rank=8):
    config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for name, x in model.named_parameters():
        if "lora_" in name:
            x.data = 0.05 * torch.randn(x.shape, generator=generator).to(x.device)
    return model


def batch(device="cpu"):
    ids = torch.randint(3, 96, (2, 16), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": ids, "labels": ids}


def gradients(model):
    model.zero_grad()
    model(**batch(model.device)).loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


def stored(model):
    return {name: x for name, x in model.named_parameters() if freezing.is_in_fp8(x)}


@contextlib.contextmanager
def multiplied_addresses():
    """Yields a set that fills with the address of each FP8 GEMM's right operand, on a CPU."""
    found = set()
    gemms = (ops.emulated_scaled_mm, ops.block_scaled_mm, ops.grouped_scaled_mm)

    class Recorder(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (*gemms, torch.ops.aten._scaled_mm.default):
                found.add(args[1].data_ptr())
            return op(*args, **kwargs or {})

    with Recorder():
        yield found


def saved_bytes(model, among):
    """The bytes that a step saves in tensors with as many elements as one of these weights."""
    own, sizes, found = {x._data.data_ptr() for x in among}, {x.numel() for x in among}, {}

    def pack(x):
        if type(x) is torch.Tensor and x.numel() in sizes and x.data_ptr() not in own:
            found[x.data_ptr()] = x.nbytes
        return x

    ids = torch.ones(1, 7, dtype=torch.long, device=model.device)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        model(input_ids=ids, labels=ids)
    return sum(found.values())


def as_on_a_gpu():
    """Without a GPU, transformers dequantizes a fine-grained checkpoint as it loads it."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    return mock.patch.object(quantizer, "validate_environment")
