"""Estimate a whole step's time on a GPU, in bf16 and in FP8, from a run on FakeTensors.

The GEMMs take their roofline time, divided by the cost model's speedup where they are converted.
Everything else takes as long in FP8 as in bf16, except LoRA's adds, which are fused into a GEMM,
and the token routing of converted experts.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..core.devices import Gpu
from ..core.options import Options
from ..core.recipes import GemmRole
from ..planning import cost, shards
from ..planning.plan import Decision
from .eager_trace import Attention, Matmul

# Both are measured on Llama 8B's block, on an H100.
_ATTENTION_RATE = 0.62  # fused attention's FLOP/s, as a fraction of `Gpu.bf16_flops`
_POINTWISE_PASSES = {"forward": 1.0, "backward": 2.4}
"""Memory passes over the GEMMs' inputs and outputs, by norms, activations and losses."""

# Both are measured on the expert layers of Mixtral and Qwen3-30B-A3B.
_ROUTING_PASSES = 1.5
"""Extra memory passes per grouped GEMM. They also cover its shortfall from the roofline."""
_ROUTING_SAVED = 0.8
"""The routing passes that conversion saves, beyond what the cost model counts."""

_ATTENTION_BACKWARD = 2.5  # five GEMMs, against two in forward
_ADAMW_PASSES = 7
"""AdamW reads the parameter, its gradient and two moments, and writes all but the gradient."""


class Estimate(NamedTuple):
    """Seconds of a bf16 step, by part, and the seconds that FP8 saves."""

    converted_gemms: float
    other_gemms: float
    attention: float
    pointwise: float
    optimizer: float
    saved: float

    @property
    def bf16_seconds(self) -> float:
        return sum(self) - self.saved

    @property
    def speedup(self) -> float:
        return self.bf16_seconds / (self.bf16_seconds - self.saved) if self.bf16_seconds else 1.0


def speedups(decisions: Sequence[Decision], options: Options, gpu: Gpu) -> list[float | None]:
    """Return each site's speedup, or None if it is not converted.

    The planner prices every site as if it had all three GEMMs, and none that a rule decides.
    """

    def planned(decision: Decision) -> float | None:
        return decision.speedup if len(decision.site.roles) == len(GemmRole) else None

    siblings = defaultdict(list)
    for site in (x.site for x in decisions if x.converted and not planned(x)):
        siblings[site.input or site.node].append(shards.largest_shard(site))

    def speedup(decision: Decision) -> float:
        site = decision.site
        group, recipe = siblings[site.input or site.node], site.recipe(options.recipe)
        return planned(decision) or cost.predict(group, cost.HostShare(0, 0), recipe, gpu, True)

    return [speedup(decision) if decision.converted else None for decision in decisions]


def estimate_step(
    matmuls: Iterable[tuple[Matmul, float | None]],
    attention: Iterable[Attention],
    parameters: Iterable[Tensor],
    gpu: Gpu,
) -> Estimate:
    """Estimate a step from (matmul, speedup or None) pairs and the trainable `parameters`."""
    converted = other = saved = pointwise_bytes = 0.0
    follows_fp8 = False
    for matmul, speedup in matmuls:
        activations = 2 * matmul.activation_elements
        memory_seconds = (activations + 2 * matmul.weight_elements) / gpu.bandwidth
        seconds = max(matmul.forward_flops / gpu.bf16_flops, memory_seconds)
        seconds *= matmul.gemms + matmul.recomputed
        if speedup:
            converted += seconds
            saved += seconds - seconds / speedup
        else:
            other += seconds
        passes = _POINTWISE_PASSES["forward"] * (1 + matmul.recomputed)
        passes += _POINTWISE_PASSES["backward"] * (matmul.gemms > 1)
        routings = matmul.grouped * (matmul.gemms + matmul.recomputed)
        pointwise_bytes += activations * (passes + routings * _ROUTING_PASSES)
        saved += bool(speedup) * activations * routings * _ROUTING_SAVED / gpu.bandwidth
        if not any("lora_" in name for name in matmul.weights):
            follows_fp8 = bool(speedup)
        elif follows_fp8 and any("lora_B" in name for name in matmul.weights):
            saved += activations * passes / gpu.bandwidth
    flops = sum(
        x.forward_flops * (1 + x.recomputed + x.has_backward * _ATTENTION_BACKWARD)
        for x in attention
    )
    return Estimate(
        converted_gemms=converted,
        other_gemms=other,
        attention=flops / (_ATTENTION_RATE * gpu.bf16_flops),
        pointwise=pointwise_bytes / gpu.bandwidth,
        optimizer=_ADAMW_PASSES * sum(x.nbytes for x in parameters) / gpu.bandwidth,
        saved=saved,
    )
