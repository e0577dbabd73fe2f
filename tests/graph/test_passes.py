"""A golden for each pass. Run with EXPECTTEST_ACCEPT=1 and without -n to update them."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.common.models import ExpertLayer
from fp8inductor.passes.lowering.inductor_lowerings import POOL
from tests.helpers import Lambda
from tools.tracing import trace


def after(name, build, shape=(32, 64), graph=0, **options):
    """Return the listing after a pass. Once partitioned, graph 0 is forward and 1 backward."""
    return trace(build, shape, policy="always", **options).listings[name][graph]


def model(function, **widths):
    return lambda: Lambda(
        function, **{name: nn.Linear(*size, bias=False) for name, size in widths.items()}
    )


linear = model(lambda s, x: s.a(x), a=(64, 48))
siblings = model(lambda s, x: s.a(x) * s.b(x), a=(64, 48), b=(64, 48))
swiglu = model(
    lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x)), gate=(64, 96), up=(64, 96), down=(96, 48)
)


def test_fold_batches():
    build = lambda: Lambda(lambda s, x: x.bmm(s.w.expand(4, 64, 48)), w=torch.empty(64, 48))  # noqa: E731
    assert_expected_inline(
        after("fold_batches", build, (4, 8, 64)),
        """\
%0 = mm(bf16[32,64], bf16[64,48]) -> bf16[32,48]
%1 = mm(bf16[32,48], bf16[48,64]) -> bf16[32,64]
%2 = mm(bf16[64,32], bf16[32,48]) -> bf16[64,48]""",
    )


def test_rewrite_gemms():
    assert_expected_inline(
        after("rewrite_gemms", linear, recipe="tensorwise"),
        """\
%0 = amax(bf16[32,64]) -> f32[]
%1 = quantize(bf16[32,64], %0.2) -> e4m3[32,64] f32[]
%2 = amax(bf16[48,64]) -> f32[]
%3 = quantize(bf16[48,64], %2.2) -> e4m3[48,64] f32[]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]
%5 = amax(bf16[32,48]) -> f32[]
%6 = quantize(bf16[32,48], %5.2, transpose) -> e5m2[48,32] f32[]
%7 = amax(bf16[32,64]) -> f32[]
%8 = quantize(bf16[32,64], %7.2, transpose) -> e4m3[64,32] f32[]
%9 = scaled_mm(%6.0, %8.0, %6.1, %8.1) -> bf16[48,64]
%10 = amax(bf16[32,48]) -> f32[]
%11 = quantize(bf16[32,48], %10.2) -> e5m2[32,48] f32[]
%12 = amax(bf16[48,64]) -> f32[]
%13 = quantize(bf16[48,64], %12.2, transpose) -> e4m3[64,48] f32[]
%14 = scaled_mm(%11.0, %13.0, %11.1, %13.1) -> bf16[32,64]""",
    )


def test_rewrite_gemms_pads():
    build = model(lambda s, x: s.a(x), a=(72, 200))
    assert_expected_inline(
        after("share_casts", build, (13, 72), fast_accum=False),
        """\
%0 = amax(bf16[13,72]) -> f32[13,1] f32[1,72]
%1 = quantize(bf16[13,72], %0.0) -> e4m3[13,80] f32[13,1]
%2 = amax(bf16[200,72]) -> f32[200,1] f32[1,72]
%3 = quantize(bf16[200,72], %2.0) -> e4m3[208,80] f32[208,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1) -> bf16[13,208]
%5 = amax(bf16[13,200]) -> f32[13,1] f32[1,200]
%6 = quantize(bf16[13,200], %5.1, transpose) -> e4m3[200,16] f32[200,1]
%7 = quantize(bf16[13,72], %0.1, transpose) -> e4m3[80,16] f32[80,1]
%8 = scaled_mm(%6.0, %7.0, %6.1, %7.1) -> bf16[200,80]
%9 = quantize(bf16[13,200], %5.0) -> e4m3[13,208] f32[13,1]
%10 = quantize(bf16[200,72], %2.1, transpose) -> e4m3[80,208] f32[80,1]
%11 = scaled_mm(%9.0, %10.0, %9.1, %10.1) -> bf16[13,80]""",
    )


def test_long_contractions_are_padded_to_cache_lines():
    """Tokens are always padded, and features unless they are a multiple of 32."""
    build = model(lambda s, x: s.a(x), a=(1040, 2080))
    assert_expected_inline(
        after("share_casts", build, (8200, 1040)),
        """\
%0 = amax(bf16[8200,1040]) -> f32[8200,1] f32[1,1040]
%1 = quantize(bf16[8200,1040], %0.0) -> e4m3[8200,1152] f32[8200,1]
%2 = amax(bf16[2080,1040]) -> f32[2080,1] f32[1,1040]
%3 = quantize(bf16[2080,1040], %2.0) -> e4m3[2080,1152] f32[2080,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[8200,2080]
%5 = amax(bf16[8200,2080]) -> f32[8200,1] f32[1,2080]
%6 = quantize(bf16[8200,2080], %5.1, transpose) -> e4m3[2080,8320] f32[2080,1]
%7 = quantize(bf16[8200,1040], %0.1, transpose) -> e4m3[1040,8320] f32[1040,1]
%8 = scaled_mm(%6.0, %7.0, %6.1, %7.1) -> bf16[2080,1040]
%9 = quantize(bf16[8200,2080], %5.0) -> e4m3[8200,2080] f32[8200,1]
%10 = quantize(bf16[2080,1040], %2.1, transpose) -> e4m3[1040,2080] f32[1040,1]
%11 = scaled_mm(%9.0, %10.0, %9.1, %10.1) -> bf16[8200,1040]""",
    )


def test_rewrite_gemms_leaves_grad_weight_to_the_recipe():
    assert_expected_inline(
        after("share_casts", linear, recipe="rowwise_with_gw_hp"),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = amax(bf16[48,64]) -> f32[48,1] f32[1,64]
%3 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]
%5 = mm(bf16[48,32], bf16[32,64]) -> bf16[48,64]
%6 = amax(bf16[32,48]) -> f32[32,1]
%7 = quantize(bf16[32,48], %6.0) -> e4m3[32,48] f32[32,1]
%8 = quantize(bf16[48,64], %2.1, transpose) -> e4m3[64,48] f32[64,1]
%9 = scaled_mm(%7.0, %8.0, %7.1, %8.1) -> bf16[32,64]""",
    )


def test_share_casts():
    assert_expected_inline(
        after("share_casts", siblings, train=False),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = amax(bf16[48,64]) -> f32[48,1]
%3 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]
%5 = amax(bf16[48,64]) -> f32[48,1]
%6 = quantize(bf16[48,64], %5.0) -> e4m3[48,64] f32[48,1]
%7 = scaled_mm(%1.0, %6.0, %1.1, %6.1, fast_accum) -> bf16[32,48]""",
    )


def test_merge_forward_gemms():
    assert_expected_inline(
        after("merge_forward_gemms", siblings, train=False),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = amax(bf16[48,64]) -> f32[48,1]
%3 = amax(bf16[48,64]) -> f32[48,1]
%4 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%5 = quantize(bf16[48,64], %3.0) -> e4m3[48,64] f32[48,1]
%6 = concat(%4.0, %5.0) -> e4m3[96,64]
%7 = concat(%4.1, %5.1) -> f32[96,1]
%8 = scaled_mm(%1.0, %6, %1.1, %7, fast_accum) -> bf16[32,96]""",
    )


def test_merge_grad_input_gemms():
    assert_expected_inline(
        after("merge_grad_input_gemms", siblings, recipe="rowwise_with_gw_hp"),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = amax(bf16[48,64]) -> f32[48,1] f32[1,64] f32[]
%3 = amax(bf16[48,64]) -> f32[48,1] f32[1,64] f32[]
%4 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%5 = quantize(bf16[48,64], %3.0) -> e4m3[48,64] f32[48,1]
%6 = concat(%4.0, %5.0) -> e4m3[96,64]
%7 = concat(%4.1, %5.1) -> f32[96,1]
%8 = scaled_mm(%1.0, %6, %1.1, %7, fast_accum) -> bf16[32,96]
%9 = mm(bf16[48,32], bf16[32,64]) -> bf16[48,64]
%10 = amax(bf16[32,48]) -> f32[32,1]
%11 = mm(bf16[48,32], bf16[32,64]) -> bf16[48,64]
%12 = amax(bf16[32,48]) -> f32[32,1]
%13 = quantize(bf16[32,48], f32[32,1]) -> e4m3[32,48] f32[32,1]
%14 = quantize(bf16[32,48], f32[32,1]) -> e4m3[32,48]
%15 = concat(%13.0, %14.0) -> e4m3[32,96]
%16 = quantize(bf16[48,64], f32[1,64], transpose) -> e4m3[64,48] f32[64,1]
%17 = quantize(bf16[48,64], f32[1,64], transpose) -> e4m3[64,48]
%18 = concat(%16.0, %17.0) -> e4m3[64,96]
%19 = scaled_mm(%15, %18, %13.1, %16.1) -> bf16[32,64]""",
    )


def test_merge_grad_weight_gemms():
    assert_expected_inline(
        after("merge_grad_weight_gemms", siblings),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1] f32[1,64]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = amax(bf16[48,64]) -> f32[48,1] f32[1,64] f32[]
%3 = amax(bf16[48,64]) -> f32[48,1] f32[1,64] f32[]
%4 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%5 = quantize(bf16[48,64], %3.0) -> e4m3[48,64] f32[48,1]
%6 = concat(%4.0, %5.0) -> e4m3[96,64]
%7 = concat(%4.1, %5.1) -> f32[96,1]
%8 = scaled_mm(%1.0, %6, %1.1, %7, fast_accum) -> bf16[32,96]
%9 = amax(bf16[32,48]) -> f32[32,1] f32[1,48]
%10 = quantize(bf16[32,64], %0.1, transpose) -> e4m3[64,32] f32[64,1]
%11 = amax(bf16[32,48]) -> f32[32,1] f32[1,48]
%12 = quantize(bf16[32,48], %9.1, transpose) -> e4m3[48,32] f32[48,1]
%13 = quantize(bf16[32,48], %11.1, transpose) -> e4m3[48,32] f32[48,1]
%14 = concat(%12.0, %13.0) -> e4m3[96,32]
%15 = concat(%12.1, %13.1) -> f32[96,1]
%16 = scaled_mm(%14, %10.0, %15, %10.1) -> bf16[96,64]
%17 = quantize(bf16[32,48], f32[32,1]) -> e4m3[32,48] f32[32,1]
%18 = quantize(bf16[32,48], f32[32,1]) -> e4m3[32,48]
%19 = concat(%17.0, %18.0) -> e4m3[32,96]
%20 = quantize(bf16[48,64], f32[1,64], transpose) -> e4m3[64,48] f32[64,1]
%21 = quantize(bf16[48,64], f32[1,64], transpose) -> e4m3[64,48]
%22 = concat(%20.0, %21.0) -> e4m3[64,96]
%23 = scaled_mm(%19, %22, %17.1, %20.1) -> bf16[32,64]""",
    )


def test_recompute_casts():
    assert_expected_inline(
        after("recompute_casts", linear),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1] f32[1,64]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = amax(bf16[48,64]) -> f32[48,1] f32[1,64]
%3 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]
%5 = amax(bf16[32,48]) -> f32[32,1] f32[1,48]
%6 = quantize(bf16[32,48], %5.1, transpose) -> e4m3[48,32] f32[48,1]
%7 = quantize(bf16[32,64], %0.1, transpose) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%8 = scaled_mm(%6.0, %7.0, %6.1, %7.1) -> bf16[48,64]
%9 = quantize(bf16[32,48], %5.0) -> e4m3[32,48] f32[32,1]
%10 = quantize(bf16[48,64], %2.1, transpose) -> e4m3[64,48] f32[64,1]  # MUST_RECOMPUTE
%11 = scaled_mm(%9.0, %10.0, %9.1, %10.1) -> bf16[32,64]""",
    )


def test_casts_inherit_checkpointing():
    build = model(lambda s, x: checkpoint(s.a, x, use_reentrant=False), a=(64, 48))
    assert_expected_inline(
        after("recompute_casts", build),
        """\
%0 = amax(bf16[32,64]) -> f32[32,1] f32[1,64]
%1 = quantize(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]  # PREFER_RECOMPUTE
%2 = amax(bf16[48,64]) -> f32[48,1] f32[1,64]
%3 = quantize(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]  # PREFER_RECOMPUTE
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]  # PREFER_RECOMPUTE
%5 = amax(bf16[32,48]) -> f32[32,1] f32[1,48]
%6 = quantize(bf16[32,48], %5.1, transpose) -> e4m3[48,32] f32[48,1]
%7 = quantize(bf16[32,64], %0.1, transpose) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%8 = scaled_mm(%6.0, %7.0, %6.1, %7.1) -> bf16[48,64]
%9 = quantize(bf16[32,48], %5.0) -> e4m3[32,48] f32[32,1]
%10 = quantize(bf16[48,64], %2.1, transpose) -> e4m3[64,48] f32[64,1]  # MUST_RECOMPUTE
%11 = scaled_mm(%9.0, %10.0, %9.1, %10.1) -> bf16[32,64]""",
    )


def test_defer_scales():
    """The dgrad feeds a pointwise op. The wgrad would need a kernel of its own."""
    build = model(lambda s, x: s.a(x.sin()), a=(64, 48))
    assert_expected_inline(
        after("defer_scales", build, graph=1),
        """\
%0 = amax(bf16[32,48]) -> f32[32,1] f32[1,48]
%1 = quantize(bf16[32,48], %0.1, transpose) -> e4m3[48,32] f32[48,1]
%2 = quantize(bf16[32,64], f32[1,64], transpose) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%3 = scaled_mm(%1.0, %2.0, %1.1, %2.1) -> bf16[48,64]
%4 = quantize(bf16[32,48], %0.0) -> e4m3[32,48] f32[32,1]
%5 = quantize(bf16[48,64], f32[1,64], transpose) -> e4m3[64,48] f32[64,1]  # MUST_RECOMPUTE
%6 = scaled_mm(%4.0, %5.0, f32[]) -> bf16[32,64]""",
    )


def test_only_a_long_contraction_pays_for_a_pass_over_the_result():
    def deferred(tokens):
        return after("defer_scales", linear, (tokens, 64), graph=1).count("f32[]) -> bf16[48,64]")

    assert (deferred(16384), deferred(32768)) == (0, 1)


def test_siblings_stay_apart_where_merging_costs_more():
    def gemms(build, shape, **options):
        return after("merge_grad_weight_gemms", build, shape, **options).count("scaled_mm")

    def attention(s, x):
        return F.scaled_dot_product_attention(*(f(x)[:, None] for f in (s.q, s.k, s.v)))

    assert gemms(siblings, (32, 64)) == 3
    assert gemms(model(attention, q=(64, 64), k=(64, 64), v=(64, 64)), (2, 32, 64)) == 3 + 2
    wide = model(lambda s, x: s.a(x) * s.b(x), a=(4096, 4096), b=(4096, 4096))
    assert gemms(wide, (32, 4096)) == 2 + 2
    assert gemms(wide, (128, 4096), recipe="blockwise") == 3


def test_outline_casts():
    assert_expected_inline(
        after("outline_casts", linear),
        """\
%0 = kernel<amax*2>(bf16[32,64]) -> f32[32,1] f32[1,64]
%1 = kernel<scale>(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = kernel<amax*2>(bf16[48,64]) -> f32[48,1] f32[1,64]
%3 = kernel<scale>(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]""",
    )


def test_absorb_producers():
    build = model(lambda s, x: s.b(F.gelu(s.a(x))), a=(64, 96), b=(96, 48))
    assert_expected_inline(
        after("absorb_producers", build, train=False),
        """\
%0 = kernel<amax>(bf16[32,64]) -> f32[32,1]
%1 = kernel<scale>(bf16[32,64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = kernel<amax>(bf16[96,64]) -> f32[96,1]
%3 = kernel<scale>(bf16[96,64], %2.0) -> e4m3[96,64] f32[96,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,96]
%5 = kernel<amax>(%4) -> f32[32,1]
%6 = kernel<scale>(%4, %5.0) -> e4m3[32,96] f32[32,1]
%7 = kernel<amax>(bf16[48,96]) -> f32[48,1]
%8 = kernel<scale>(bf16[48,96], %7.0) -> e4m3[48,96] f32[48,1]
%9 = scaled_mm(%6.0, %8.0, %6.1, %8.1, fast_accum) -> bf16[32,48]""",
    )


def test_absorb_producers_stops_at_a_residual_stream():
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.relu())
        return x

    def build():
        return Lambda(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(8)))

    kernels = trace(build, (32, 64), policy="always", train=False).kernels()
    assert max(sum(x.shape == (32, 64) for x in inputs) for _, inputs in kernels) <= 2


def test_fuse_norms():
    def build():
        return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 48, bias=False))

    assert_expected_inline(
        after("fuse_norms", build),
        """\
%0 = kernel<sum*2 amax*2>(bf16[32,64], bf16[64], bf16[64]) -> f32[32,1] f32[1,64] f32[32,1] f32[32,1]
%1 = kernel<scale>(bf16[32,64], %0.3, %0.2, bf16[64], bf16[64], %0.0) -> e4m3[32,64] f32[32,1]
%2 = kernel<amax*2>(bf16[48,64]) -> f32[48,1] f32[1,64]
%3 = kernel<scale>(bf16[48,64], %2.0) -> e4m3[48,64] f32[48,1]
%4 = scaled_mm(%1.0, %3.0, %1.1, %3.1, fast_accum) -> bf16[32,48]""",
    )


def test_fuse_norms_written_out_by_hand():
    def forward(self, x):
        wide = x.float()
        return self.a((wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype))

    assert_expected_inline(
        after("lower", model(forward, a=(64, 48)), train=False),
        """\
%0 = kernel<sum amax scale>(bf16[32,64]) -> e4m3[32,64] f32[32,1]
%1 = kernel<amax scale>(bf16[48,64]) -> e4m3[48,64] f32[48,1]
%2 = emulated_scaled_mm(%0.0, %1.0, %0.1, %1.1) -> bf16[32,48]""",
    )


def test_fuse_column_sums():
    assert_expected_inline(
        after("fuse_column_sums", lambda: nn.Linear(64, 48), graph=1),
        """\
%0 = kernel<sum amax*2>(bf16[32,48]) -> f32[32,1] f32[1,48] bf16[1,48]
%1 = kernel<scale>(bf16[32,48], %0.0) -> e4m3[32,48] f32[32,1]
%2 = kernel<scale>(bf16[48,64], f32[1,64]) -> e4m3[64,48] f32[64,1]  # MUST_RECOMPUTE
%3 = scaled_mm(%1.0, %2.0, %1.1, %2.1) -> bf16[32,64]
%4 = kernel<scale>(bf16[32,48], %0.1) -> e4m3[48,32] f32[48,1]
%5 = kernel<scale>(bf16[32,64], f32[1,64]) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%6 = scaled_mm(%4.0, %5.0, %4.1, %5.1) -> bf16[48,64]""",
    )


def test_merge_amaxes():
    assert_expected_inline(
        after("merge_amaxes", swiglu, graph=1, recipe="tensorwise"),
        """\
%0 = kernel<amax>(bf16[32,48]) -> f32[]
%1 = kernel<scale>(bf16[32,48], %0.0) -> e5m2[48,32] f32[]
%2 = kernel<scale>(bf16[32,96], bf16[32,96], f32[]) -> e4m3[96,32] f32[]  # MUST_RECOMPUTE
%3 = scaled_mm(%1.0, %2.0, %1.1, %2.1) -> bf16[48,96]
%4 = kernel<scale>(bf16[32,48], %0.0) -> e5m2[32,48] f32[]
%5 = kernel<scale>(bf16[48,96], f32[]) -> e4m3[96,48] f32[]  # MUST_RECOMPUTE
%6 = scaled_mm(%4.0, %5.0, %4.1, %5.1) -> bf16[32,96]
%7 = kernel<scale>(bf16[32,64], f32[]) -> e4m3[64,32] f32[]  # MUST_RECOMPUTE
%8 = kernel<scale>(bf16[96,64], f32[]) -> e4m3[64,96] f32[]  # MUST_RECOMPUTE
%9 = kernel<amax*2>(%6, bf16[32,96], bf16[32,96]) -> f32[] f32[]
%10 = kernel<scale>(%6, bf16[32,96], %9.0) -> e5m2[96,32] f32[]
%11 = scaled_mm(%10.0, %7.0, %10.1, %7.1) -> bf16[96,64]
%12 = kernel<scale>(%6, bf16[32,96], %9.0) -> e5m2[32,96] f32[]
%13 = scaled_mm(%12.0, %8.0, %12.1, %8.1) -> bf16[32,64]
%14 = kernel<scale>(%6, bf16[32,96], bf16[32,96], %9.1) -> e5m2[96,32] f32[]
%15 = scaled_mm(%14.0, %7.0, %14.1, %7.1) -> bf16[96,64]
%16 = kernel<scale>(%6, bf16[32,96], bf16[32,96], %9.1) -> e5m2[32,96] f32[]
%17 = kernel<scale>(bf16[96,64], f32[]) -> e4m3[64,96] f32[]  # MUST_RECOMPUTE
%18 = scaled_mm(%16.0, %17.0, %16.1, %17.1) -> bf16[32,64]""",
    )


def test_cast_in_one_pass():
    assert_expected_inline(
        after("cast_in_one_pass", linear),
        """\
%0 = kernel<amax*2 scale>(bf16[32,64]) -> f32[1,64] e4m3[32,64] f32[32,1]
%1 = kernel<amax*2 scale>(bf16[48,64]) -> f32[1,64] e4m3[48,64] f32[48,1]
%2 = scaled_mm(%0.2, %1.2, %0.3, %1.3, fast_accum) -> bf16[32,48]""",
    )


def test_a_very_wide_activation_leaves_its_column_amaxes_to_the_backward():
    wide = model(lambda s, x: s.b(F.silu(s.a(x))), a=(64, 20480), b=(20480, 48))
    forward, backward = trace(wide, (32, 64), policy="always").listings["merge_casts"]
    assert_expected_inline(
        forward,
        """\
%0 = kernel<amax*2 scale>(bf16[32,64]) -> f32[1,64] e4m3[32,64] f32[32,1]
%1 = kernel<amax*2 scale>(bf16[20480,64]) -> f32[1,64] e4m3[20480,64] f32[20480,1]
%2 = scaled_mm(%0.2, %1.2, %0.3, %1.3, fast_accum) -> bf16[32,20480]
%3 = kernel<amax scale>(%2) -> e4m3[32,20480] f32[32,1]
%4 = kernel<amax*2>(bf16[48,20480]) -> f32[48,1] f32[1,20480]
%5 = kernel<scale>(bf16[48,20480], %4.0) -> e4m3[48,20480] f32[48,1]
%6 = scaled_mm(%3.1, %5.0, f32[]) -> bf16[32,48]""",
    )
    assert_expected_inline(
        backward,
        """\
%0 = kernel<amax*2>(bf16[32,48]) -> f32[1,48] f32[32,1]
%1 = kernel<scale*2>(bf16[32,48], %0.0, %0.1) -> e4m3[48,32] f32[48,1] e4m3[32,48] f32[32,1]
%2 = kernel<scale>(bf16[48,20480], f32[1,20480]) -> e4m3[20480,48] f32[20480,1]  # MUST_RECOMPUTE
%3 = scaled_mm(%1.2, %2.0, f32[]) -> bf16[32,20480]
%4 = kernel<amax*3>(bf16[32,20480], %3, %1.3, %2.1) -> f32[1,20480] f32[1,20480] f32[32,1]
%5 = kernel<scale>(bf16[32,64], f32[1,64]) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%6 = kernel<scale*3>(bf16[32,20480], %4.0, %3, %1.3, %2.1, %4.1, %4.2) -> e4m3[20480,32] f32[20480,1] e4m3[20480,32] f32[20480,1] e4m3[32,20480] f32[32,1]
%7 = scaled_mm(%1.0, %6.0, %1.1, %6.1) -> bf16[48,20480]
%8 = scaled_mm(%6.2, %5.0, %6.3, %5.1) -> bf16[20480,64]
%9 = kernel<scale>(bf16[20480,64], f32[1,64]) -> e4m3[64,20480] f32[64,1]  # MUST_RECOMPUTE
%10 = scaled_mm(%6.4, %9.0, f32[]) -> bf16[32,64]""",
    )


def test_a_row_that_no_block_can_hold_takes_two_passes():
    listing = after("merge_casts", model(lambda s, x: s.a(x), a=(32784, 48)), (32, 32784))
    assert listing.count("kernel<amax*2>") == listing.count("kernel<scale>") == 2


def test_merge_casts():
    assert_expected_inline(
        after("merge_casts", linear, graph=1, recipe="tensorwise"),
        """\
%0 = kernel<amax>(bf16[32,48]) -> f32[]
%1 = kernel<scale>(bf16[32,64], f32[]) -> e4m3[64,32] f32[]  # MUST_RECOMPUTE
%2 = kernel<scale>(bf16[32,48], %0.0) -> e5m2[48,32] f32[] e5m2[32,48]
%3 = scaled_mm(%2.0, %1.0, %2.1, %1.1) -> bf16[48,64]
%4 = kernel<scale>(bf16[48,64], f32[]) -> e4m3[64,48] f32[]  # MUST_RECOMPUTE
%5 = scaled_mm(%2.2, %4.0, %2.1, %4.1) -> bf16[32,64]""",
    )


def test_pool_accumulators():
    forward, _ = trace(swiglu, (32, 64), policy="always").graphs
    slots = [str(tuple(node.meta[POOL])) for node in forward.nodes if POOL in node.meta]
    assert_expected_inline(
        "\n".join(slots),
        """\
(0, (64, 1, 64, 1, 64, 96, 96), 0)
(0, (64, 1, 64, 1, 64, 96, 96), 1)
(0, (64, 1, 64, 1, 64, 96, 96), 2)
(0, (64, 1, 64, 1, 64, 96, 96), 3)
(0, (64, 1, 64, 1, 64, 96, 96), 4)
(0, (64, 1, 64, 1, 64, 96, 96), 5)
(0, (64, 1, 64, 1, 64, 96, 96), 6)""",
    )


def test_lower():
    assert_expected_inline(
        after("lower", swiglu, graph=1),
        """\
%0 = kernel<amax*2>(bf16[32,48]) -> f32[1,48] f32[32,1]
%1 = kernel<scale*2>(bf16[32,48], %0.0, %0.1) -> e4m3[48,32] f32[48,1] e4m3[32,48] f32[32,1]
%2 = kernel<scale>(bf16[48,96], f32[1,96]) -> e4m3[96,48] f32[96,1]  # MUST_RECOMPUTE
%3 = emulated_scaled_mm(%1.2, %2.0, f32[]) -> bf16[32,96]
%4 = kernel<scale>(bf16[32,64], f32[1,64]) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%5 = kernel<amax*4>(%3, %1.3, %2.1, bf16[32,96], bf16[32,96]) -> f32[1,96] f32[32,1] f32[1,96] f32[32,1]
%6 = kernel<scale*5>(bf16[32,96], bf16[32,96], f32[1,96], %3, %1.3, %2.1, %5.0, %5.2, %5.1, f32[], f32[], %5.3) -> e4m3[96,32] f32[96,1] e4m3[96,32] f32[96,1] e4m3[96,32] f32[96,1] e4m3[32,96] f32[32,1] e4m3[32,96]
%7 = emulated_scaled_mm(%1.0, %6.0, %1.1, %6.1) -> bf16[48,96]
%8 = concat(%6.2, %6.4) -> e4m3[192,32]
%9 = concat(%6.3, %6.5) -> f32[192,1]
%10 = emulated_scaled_mm(%8, %4.0, %9, %4.1) -> bf16[192,64]
%11 = concat(%6.6, %6.8) -> e4m3[32,192]
%12 = kernel<scale*2>(bf16[96,64], f32[1,64], f32[], f32[], f32[1,64], bf16[96,64]) -> e4m3[64,96] f32[64,1] e4m3[64,96]  # MUST_RECOMPUTE
%13 = concat(%12.0, %12.2) -> e4m3[64,192]
%14 = emulated_scaled_mm(%11, %13, %6.7, %12.1) -> bf16[32,64]""",
    )


def test_blockwise_takes_one_pass_for_each_matrix():
    forward, backward = trace(swiglu, (200, 64), policy="always", recipe="blockwise").listings[
        "lower"
    ]
    assert_expected_inline(
        forward,
        """\
%0 = kernel<block_amax scale>(bf16[200,64]) -> e4m3[256,128] f32[1,256]
%1 = kernel<block_amax*2 scale*2>(bf16[96,64], bf16[96,64]) -> e4m3[128,128] f32[1,1] e4m3[128,128] f32[1,1]
%2 = concat(%1.0, %1.2) -> e4m3[256,128]
%3 = concat(%1.1, %1.3) -> f32[2,1]
%4 = block_scaled_mm(%0.0, %2, %0.1, %3) -> bf16[256,256]
%5 = kernel<block_amax scale>(bf16[200,96], bf16[200,96]) -> e4m3[256,128] f32[1,256]
%6 = kernel<block_amax scale>(bf16[48,96]) -> e4m3[128,128] f32[1,1]
%7 = block_scaled_mm(%5.0, %6.0, %5.1, %6.1) -> bf16[256,128]""",
    )
    assert_expected_inline(
        backward,
        """\
%0 = kernel<block_amax*2 scale*2>(bf16[200,48]) -> e4m3[128,256] f32[2,128] e4m3[256,128] f32[1,256]
%1 = kernel<block_amax scale>(bf16[48,96]) -> e4m3[128,128] f32[1,1]  # MUST_RECOMPUTE
%2 = block_scaled_mm(%0.2, %1.0, %0.3, %1.1) -> bf16[256,128]
%3 = kernel<block_amax scale>(bf16[200,64]) -> e4m3[128,256] f32[2,128]  # MUST_RECOMPUTE
%4 = kernel<block_amax scale>(bf16[96,64]) -> e4m3[128,128] f32[1,1]  # MUST_RECOMPUTE
%5 = kernel<block_amax*5 scale*5>(bf16[200,96], bf16[200,96], bf16[200,96]) -> e4m3[128,256] f32[2,128] e4m3[256,128] f32[1,256] e4m3[128,256] f32[2,128] e4m3[128,256] f32[2,128] e4m3[256,128] f32[1,256]
%6 = block_scaled_mm(%0.0, %5.0, %0.1, %5.1) -> bf16[128,128]
%7 = block_scaled_mm(%5.2, %4.0, %5.3, %4.1) -> bf16[256,128]
%8 = concat(%5.4, %5.6) -> e4m3[256,256]
%9 = concat(%5.5, %5.7) -> f32[2,256]
%10 = block_scaled_mm(%8, %3.0, %9, %3.1) -> bf16[256,128]
%11 = kernel<block_amax scale>(bf16[96,64]) -> e4m3[128,128] f32[1,1]  # MUST_RECOMPUTE
%12 = block_scaled_mm(%5.8, %11.0, %5.9, %11.1) -> bf16[256,128]""",
    )


def test_rewrite_grouped_gemms():
    assert_expected_inline(
        after("rewrite_grouped_gemms", lambda: ExpertLayer(64, 32, 4, 2), (1, 16, 64), train=False),
        """\
%0 = mm(bf16[16,64], bf16[64,4]) -> bf16[16,4]
%1 = amax(bf16[32,64], int32[4]) -> f32[32,1]
%2 = quantize(bf16[32,64], %1.0) -> e4m3[32,64] f32[32,1]
%3 = amax(bf16[256,64]) -> f32[256,1]
%4 = quantize(bf16[256,64], %3.0) -> e4m3[256,64] f32[256,1]
%5 = grouped_scaled_mm(%2.0, %4.0, %2.1, %4.1, int32[4]) -> bf16[32,64]
%6 = amax(bf16[32,32], int32[4]) -> f32[32,1]
%7 = quantize(bf16[32,32], %6.0) -> e4m3[32,32] f32[32,1]
%8 = amax(bf16[256,32]) -> f32[256,1]
%9 = quantize(bf16[256,32], %8.0) -> e4m3[256,32] f32[256,1]
%10 = grouped_scaled_mm(%7.0, %9.0, %7.1, %9.1, int32[4]) -> bf16[32,64]""",
    )


def test_split_gradients():
    chunked = model(lambda s, x: torch.mul(*s.a(x).chunk(2, -1)), a=(64, 96))
    assert_expected_inline(
        after("lower", chunked, graph=1),
        """\
%0 = kernel<amax*4>(bf16[32,48], bf16[32,48], bf16[32,48]) -> f32[1,48] f32[32,1] f32[1,48] f32[32,1]
%1 = kernel<scale>(bf16[32,64], f32[1,64]) -> e4m3[64,32] f32[64,1]  # MUST_RECOMPUTE
%2 = kernel<scale*3>(bf16[32,48], bf16[32,48], %0.0, bf16[32,48], %0.2, %0.1, %0.3) -> e4m3[48,32] f32[48,1] e4m3[48,32] f32[48,1] e4m3[32,48] f32[32,1] e4m3[32,48]
%3 = concat(%2.0, %2.2) -> e4m3[96,32]
%4 = concat(%2.1, %2.3) -> f32[96,1]
%5 = emulated_scaled_mm(%3, %1.0, %4, %1.1) -> bf16[96,64]
%6 = concat(%2.4, %2.6) -> e4m3[32,96]
%7 = kernel<scale>(bf16[96,64], f32[1,64]) -> e4m3[64,96] f32[64,1]  # MUST_RECOMPUTE
%8 = emulated_scaled_mm(%6, %7.0, %2.5, %7.1) -> bf16[32,64]""",
    )


def test_a_broadcast_of_a_merged_result_is_not_saved():
    def attend(self, x):
        q = self.q(x).view(1, 32, 2, 16).transpose(1, 2)
        k, v = (p(x).view(1, 1, 32, 16).expand_as(q) for p in (self.k, self.v))
        return F.scaled_dot_product_attention(q * 2, k * 2, v)

    traced = trace(model(attend, q=(64, 32), k=(64, 16), v=(64, 16)), (32, 64), policy="always")
    assert "concat" in traced.listings["lower"][0]
    saved = traced.graphs[0].output_node().all_input_nodes
    assert all(0 not in node.meta["val"].stride() for node in saved)
