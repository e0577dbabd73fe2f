"""The whole pipeline. A pass takes a graph and the options, and returns how often it matched."""

from collections.abc import Callable

from torch import fx

from ..options import Options
from .absorb import absorb_producers
from .accumulators import pool_accumulators
from .async_tp import adjoin_collectives, trace_fused_collectives
from .bounds import bound_scales
from .column_sums import fuse_column_sums
from .defer_scales import defer_scales
from .derive_layouts import derive_layouts
from .epilogues import fuse_epilogues
from .fold_batches import fold_batches
from .gather_in_fp8 import gather_in_fp8
from .grouped import rewrite_grouped_gemms
from .lower import lower
from .merge import merge_amaxes, merge_casts, merge_small_casts
from .mutations import save_mutated_inputs
from .norms import fuse_norms
from .one_pass import cast_in_one_pass
from .outline import outline_casts
from .recompute import recompute_casts
from .refresh_views import refresh_views
from .regions import copy_region_slices
from .reuse_fp8 import reuse_fp8
from .rewrite import rewrite_gemms
from .share import share_casts
from .siblings import merge_forward_gemms, merge_grad_input_gemms, merge_grad_weight_gemms
from .split_gradients import split_gradients

Pass = Callable[[fx.Graph, Options], int]

STAGES: dict[str, list[Pass]] = {
    # Forward and backward in one graph, before Inductor pads or fuses any GEMM.
    "joint_custom_pre_pass": [
        fold_batches,
        rewrite_grouped_gemms,
        rewrite_gemms,
        gather_in_fp8,
        split_gradients,
        share_casts,
        bound_scales,
        merge_forward_gemms,
        merge_grad_input_gemms,
        merge_grad_weight_gemms,
        reuse_fp8,
        derive_layouts,
        adjoin_collectives,
        refresh_views,
    ],
    # The last word before the partitioner chooses what is saved for backward.
    "joint_custom_post_pass": [recompute_casts, save_mutated_inputs, refresh_views],
    # Forward and backward apart: it is now known which tensors are in memory.
    "post_grad_custom_post_pass": [
        trace_fused_collectives,
        defer_scales,
        outline_casts,
        absorb_producers,
        fuse_norms,
        fuse_column_sums,
        merge_amaxes,
        cast_in_one_pass,
        merge_casts,
        merge_small_casts,
        fuse_epilogues,
        lower,
        pool_accumulators,
        copy_region_slices,
    ],
}
