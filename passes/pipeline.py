"""The whole pipeline. A pass takes a graph and the options, and returns how often it matched."""

from collections.abc import Callable

from torch import fx

from ..options import Options
from .absorb import absorb_producers
from .fold_batches import fold_batches
from .lower import lower
from .merge import merge_kernels
from .outline import outline_casts
from .recompute import recompute_casts
from .rewrite import rewrite_gemms
from .share import share_casts

Pass = Callable[[fx.Graph, Options], int]

STAGES: dict[str, list[Pass]] = {
    # Forward and backward in one graph, before Inductor pads or fuses any GEMM.
    "joint_custom_pre_pass": [fold_batches, rewrite_gemms, share_casts],
    # The last word before the partitioner chooses what is saved for backward.
    "joint_custom_post_pass": [recompute_casts],
    # Forward and backward apart: it is now known which tensors are in memory.
    "post_grad_custom_post_pass": [outline_casts, absorb_producers, merge_kernels, lower],
}
