"""The whole pipeline: each pass, and the passes that must have run before it.

A pass takes a graph and its context, and returns how often it matched.
"""

from collections.abc import Callable

from torch import fx

from .comms.async_tp import adjoin_collectives, trace_fused_collectives
from .comms.dispatch_in_fp8 import dispatch_in_fp8
from .comms.gather_in_fp8 import gather_in_fp8
from .comms.reuse_fp8 import reuse_fp8
from .fusion.absorb import absorb_producers
from .fusion.column_sums import fuse_column_sums
from .fusion.defer_scales import defer_scales
from .fusion.merge import merge_amaxes, merge_casts, merge_small_casts
from .fusion.norms import fuse_norms
from .fusion.one_pass import cast_in_one_pass
from .fusion.outline import outline_casts
from .fusion.weight_gradients import accumulate_gradients, widen_gradients
from .fusion.write_producers import write_producers
from .ir.context import Context
from .lora.add_adapters import add_adapters
from .lora.merge_adapters import merge_adapters
from .lowering.accumulators import pool_accumulators
from .lowering.launches import lower
from .moe.biases import sum_bias_gradients
from .moe.dispatch import cast_before_dispatch
from .moe.gather_in_gemm import gather_in_gemms
from .moe.gathers import sink_gathers
from .moe.grouped import rewrite_grouped_gemms
from .moe.pairs import split_pairs
from .moe.router_gradients import outline_router_gradients
from .moe.row_masks import split_row_masks
from .moe.scatters import expand_weighted_sums, invert_scatters
from .partition.fp8_activations import save_activations_in_fp8
from .partition.mutations import save_copied_inputs, save_mutated_inputs
from .partition.recompute import recompute_casts
from .rewrite.dense import rewrite_gemms
from .rewrite.fold_batches import fold_batches
from .rewrite.label import label_gemms
from .rewrite.share_casts import share_casts
from .rewrite.siblings import merge_forward_gemms, merge_grad_input_gemms, merge_grad_weight_gemms
from .rewrite.split_gradients import split_gradients
from .workarounds.refresh_views import refresh_views, refresh_views_again
from .workarounds.regions import copy_region_slices


class Pass:
    def __init__(self, run: Callable[[fx.Graph, Context], int], *needs: Callable[..., int]) -> None:
        self.run, self.name, self.needs = run, run.__name__, [x.__name__ for x in needs]


STAGES = {
    # Forward and backward in one graph, before Inductor pads or fuses any GEMM.
    "joint_custom_pre_pass": [
        Pass(label_gemms),
        Pass(fold_batches, label_gemms),
        Pass(expand_weighted_sums, label_gemms),
        Pass(invert_scatters, label_gemms),
        Pass(sink_gathers, label_gemms),
        Pass(split_pairs, label_gemms),
        Pass(split_row_masks, label_gemms),
        Pass(sum_bias_gradients, label_gemms),
        Pass(rewrite_grouped_gemms, fold_batches),
        Pass(rewrite_gemms, fold_batches, rewrite_grouped_gemms),
        Pass(gather_in_fp8, rewrite_gemms),
        Pass(dispatch_in_fp8, rewrite_gemms),
        Pass(split_gradients, rewrite_gemms),
        Pass(share_casts, rewrite_gemms),
        Pass(cast_before_dispatch, rewrite_gemms),
        Pass(merge_forward_gemms, rewrite_gemms),
        Pass(merge_grad_input_gemms, rewrite_gemms),
        Pass(merge_grad_weight_gemms, rewrite_gemms),
        Pass(reuse_fp8, rewrite_gemms),
        Pass(adjoin_collectives, rewrite_gemms),
        Pass(merge_adapters, rewrite_gemms),
        Pass(add_adapters, rewrite_gemms),
        Pass(refresh_views),
    ],
    # Just before the partitioner chooses what is saved for backward.
    "joint_custom_post_pass": [
        Pass(save_mutated_inputs),
        Pass(save_copied_inputs, rewrite_gemms),
        Pass(save_activations_in_fp8, rewrite_gemms),
        Pass(recompute_casts, save_mutated_inputs, save_copied_inputs),
        Pass(refresh_views_again, refresh_views),
    ],
    # Separate forward and backward graphs: it is now known which tensors are materialized.
    "post_grad_custom_post_pass": [
        Pass(trace_fused_collectives),
        Pass(widen_gradients),
        Pass(defer_scales, trace_fused_collectives),
        Pass(outline_casts, rewrite_gemms, trace_fused_collectives),
        Pass(write_producers, outline_casts),
        Pass(outline_router_gradients, outline_casts),
        Pass(absorb_producers, outline_casts),
        Pass(fuse_norms, outline_casts),
        Pass(fuse_column_sums, outline_casts),
        Pass(merge_amaxes, outline_casts),
        Pass(cast_in_one_pass, outline_casts),
        Pass(merge_casts, outline_casts),
        Pass(merge_small_casts, outline_casts),
        Pass(gather_in_gemms, outline_casts),
        Pass(accumulate_gradients),
        Pass(lower, outline_casts, refresh_views_again),
        Pass(pool_accumulators, lower),
        Pass(copy_region_slices, lower),
    ],
}
PASSES = [graph_pass for stage in STAGES.values() for graph_pass in stage]
