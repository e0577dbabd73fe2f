"""The whole pipeline. A pass takes a graph and the options, and returns how often it matched."""

from collections.abc import Callable

from torch import fx

from ..core.options import Options
from .comms.async_tp import adjoin_collectives, trace_fused_collectives
from .comms.gather_in_fp8 import gather_in_fp8
from .comms.reuse_fp8 import reuse_fp8
from .fusion.absorb import absorb_producers
from .fusion.column_sums import fuse_column_sums
from .fusion.defer_scales import defer_scales
from .fusion.epilogues import fuse_epilogues
from .fusion.merge import merge_amaxes, merge_casts, merge_small_casts
from .fusion.norms import fuse_norms
from .fusion.one_pass import cast_in_one_pass
from .fusion.outline import outline_casts
from .joint.bounds import bound_scales
from .joint.derive_layouts import derive_layouts
from .joint.fold_batches import fold_batches
from .joint.grouped import rewrite_grouped_gemms
from .joint.mutations import save_mutated_inputs
from .joint.recompute import recompute_casts
from .joint.refresh_views import refresh_views
from .joint.rewrite import rewrite_gemms
from .joint.share_casts import share_casts
from .joint.siblings import merge_forward_gemms, merge_grad_input_gemms, merge_grad_weight_gemms
from .joint.split_gradients import split_gradients
from .lowering.accumulators import pool_accumulators
from .lowering.launches import lower
from .lowering.regions import copy_region_slices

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
