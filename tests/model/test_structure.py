"""Heads and routers, as a model shows them without a graph."""

import peft
from torch import nn

from fp8inductor.model.roles import Role
from fp8inductor.model.structure import Structure
from tests.helpers import Lambda


def with_role(model, role):
    structure = Structure.of(model)
    linears = [name for name, x in structure.modules.items() if isinstance(x, nn.Linear)]
    return {name for name in linears if (found := structure.finding(name)) and found.role is role}


def test_routers():
    widths = {"gating": 48, "expert_gate": 1, "scorer": 4, "shared_gate": 256, "aggregate": 64}
    layers = {name: nn.Linear(64, width) for name, width in widths.items()}
    experts = nn.ModuleList(Lambda(None, gate=nn.Linear(64, 128)) for _ in range(4))
    model = Lambda(None, moe=Lambda(None, experts=experts, **layers), gate=nn.Linear(64, 4))
    assert with_role(model, Role.ROUTER) == {"moe.gating", "moe.expert_gate", "moe.scorer"}


def test_a_layer_named_output_is_a_head_only_if_it_is_as_wide_as_the_vocabulary():
    attention = Lambda(None, position_bias=nn.Embedding(32, 4), output=nn.Linear(64, 64))
    inner = Lambda(None, tokens=nn.Embedding(96, 64), attention=attention, output=nn.Linear(64, 96))
    model = Lambda(None, inner=inner)
    assert with_role(model, Role.HEAD) == {"inner.output"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["output"]))
    parts = ("base_layer", "lora_A.default", "lora_B.default")
    assert with_role(adapted, Role.HEAD) == {f"base_model.model.inner.output.{x}" for x in parts}


def test_the_last_wide_linear_is_the_head_only_if_no_other_is():
    model = Lambda(None, tokens=nn.Embedding(96, 64), a=nn.Linear(64, 96), b=nn.Linear(96, 96))
    assert with_role(model, Role.HEAD) == {"b"}
    model.inner = Lambda(None, lm_head=nn.Linear(96, 10))
    assert with_role(model, Role.HEAD) == {"inner.lm_head"}
