"""Slow start-up work, done once in the process that the ranks are forked from."""

# ruff: noqa: F401

import torch.distributed.fsdp
import torch.distributed.tensor.parallel
from torch._inductor import codecache, cpu_vec_isa

import fp8inductor.backend

codecache.torch_key()
cpu_vec_isa.pick_vec_isa()
