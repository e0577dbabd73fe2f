"""Slow start-up work, done once in the process that the ranks are forked from."""

# ruff: noqa: F401

import torch
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
from torch._inductor import codecache, cpu_vec_isa
from torch._inductor.fx_passes import joint_graph

import fp8inductor.backend

torch.set_num_threads(1)  # a pool of threads would not survive the fork
codecache.torch_key()
cpu_vec_isa.pick_vec_isa()
joint_graph.lazy_init(torch.device("cpu"))
