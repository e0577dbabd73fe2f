"""Hooks act as in eager whenever they are registered, and cut no block into several graphs."""

import copy

import pytest
import torch
import torch.distributed as dist
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.modules import module as modules
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.compat import distributed, inductor
from tests.helpers import Lambda, assert_close, our_warnings, step
from tests.models import in_fp8, linears, llama, tokens

STRICT = {"policy": "always", "strict": True}


@pytest.fixture
def calls(monkeypatch):
    """Fills with each graph that is called. The graphs run eagerly, so results are exact."""
    called = []
    monkeypatch.setattr(
        inductor, "run", lambda gm, *_: lambda *inputs: called.append(gm) or gm.forward(*inputs)
    )
    return called


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 64), nn.Tanh())

    def forward(self, x):
        return x + self.mlp(x)


def stack():
    layers = nn.Sequential(Block(), Block(), Block())
    return Lambda(lambda self, x: self.layers(x), layers=layers)


def doubled(gradients):
    return tuple(2 * x for x in gradients)


def own_forward(module):
    module.forward = lambda x: type(module).forward(module, x) + 1
    return lambda: delattr(module, "forward")


HOOKS = {
    "forward": lambda x: x.register_forward_hook(lambda m, args, y: y + 1).remove,
    "pre": lambda x: x.register_forward_pre_hook(lambda m, args: args[0] * 2).remove,
    "backward": lambda x: x.register_full_backward_hook(lambda m, dx, dy: doubled(dx)).remove,
    "backward_pre": lambda x: x.register_full_backward_pre_hook(lambda m, dy: doubled(dy)).remove,
    "untraceable": lambda x: (
        x.register_forward_hook(torch.compiler.disable(lambda m, args, y: y + 1)).remove
    ),
    "own_forward": own_forward,
}
GLOBAL_HOOKS = {
    "forward": lambda: modules.register_module_forward_hook(
        lambda m, args, y: y + 1 if type(m) is nn.Linear else None
    ),
    "pre": lambda: modules.register_module_forward_pre_hook(
        lambda m, args: args[0] * 2 if type(m) is nn.Linear else None
    ),
    "backward": lambda: modules.register_module_full_backward_hook(
        lambda m, dx, dy: doubled(dx) if type(m) is nn.Linear else None
    ),
}


def assert_same(model, plain):
    x = torch.randn(16, 64)
    expected, grad = step(plain, x)
    torch.testing.assert_close(step(model, x, grad)[0], expected)


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_in_one_block_acts_whenever_it_is_registered(calls, kind):
    plain = stack()
    model = copy.deepcopy(plain)

    def register(name):
        return [HOOKS[kind](x.get_submodule(name)) for x in (model, plain)]

    removals = register("layers.1.mlp")
    fp8inductor.prepare(model, STRICT)
    assert_same(model, plain)
    removals += register("layers.2.mlp.0")
    assert_same(model, plain)
    torch.compiler.reset()  # only a call that compiles is reported
    assert in_fp8(model, torch.randn(16, 64, requires_grad=True)) == linears(model)
    for remove in removals:
        remove()
    assert_same(model, plain)


@pytest.mark.interpreted
def test_a_checkpoint_recomputes_with_its_own_graph_after_a_later_block_breaks():
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    plain = Lambda(forward, layers=stack().layers)
    model = fp8inductor.prepare(copy.deepcopy(plain), STRICT)
    for x in (model, plain):
        HOOKS["backward_pre"](x.layers[2].mlp[1])
    assert_close(plain, torch.randn(16, 64), compiled=model, limit=0.08)


@pytest.mark.parametrize("kind", GLOBAL_HOOKS)
def test_a_global_hook_acts_after_a_first_step(calls, kind):
    plain = stack()
    model = fp8inductor.prepare(copy.deepcopy(plain), STRICT)
    assert_same(model, plain)
    with GLOBAL_HOOKS[kind]():
        assert_same(model, plain)
    assert_same(model, plain)


@pytest.mark.parametrize("route", ["backend", "enable"])
def test_hooks_act_in_blocks_that_the_user_compiles(calls, route):
    plain = stack()
    model = copy.deepcopy(plain)
    with fp8inductor.enable():
        for block in model.layers:
            block.compile(backend="fp8" if route == "backend" else "inductor")
        assert_same(model, plain)
        for x in (model, plain):
            HOOKS["forward"](x.layers[1].mlp)
        assert_same(model, plain)
        with GLOBAL_HOOKS["pre"]():
            assert_same(model, plain)
    assert len(calls) == 9


def no_op_hooks(model, mesh):
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)


def device_map(model, mesh):
    for module in model.model.layers.modules():
        if module is not model.model.layers:
            add_hook_to_module(module, AlignDevicesHook("cpu"))


def stock_tp_plan(model, mesh):
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    for layer in model.model.layers:
        for name, module in layer.named_modules():
            if style := plan.get(f"*.{name.rpartition('.')[2]}"):
                parallelize_module(module, mesh, style, src_data_rank=None)


@pytest.fixture
def mesh():
    distributed.join_fake_process_group(0, 2)
    yield dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    dist.destroy_process_group()


def assert_one_graph_call_per_layer(model, calls):
    before = counters["stats"]["unique_graphs"]
    with our_warnings() as said:
        names = in_fp8(fp8inductor.prepare(model, STRICT), tokens())
    assert (len(calls), said) == (2, [])
    assert names == linears(model, "layers")
    return counters["stats"]["unique_graphs"] - before


@pytest.mark.parametrize("add", [no_op_hooks, device_map, stock_tp_plan])
def test_hooks_on_linears_leave_each_layer_in_one_graph(calls, mesh, add):
    model = llama()
    add(model, mesh)
    graphs = assert_one_graph_call_per_layer(model, calls)
    assert graphs == 1 or add is device_map  # dynamo guards on the identity of each partial


def test_a_models_own_tp_plan_leaves_each_layer_in_one_graph(calls, mesh, tmp_path):
    from transformers.distributed import DistributedConfig

    llama().save_pretrained(tmp_path)
    model = type(llama()).from_pretrained(tmp_path, distributed_config=DistributedConfig(tp_size=2))
    assert assert_one_graph_call_per_layer(model.train(), calls) == 1


@pytest.mark.interpreted
def test_a_checkpoint_does_not_recompute_with_the_broken_graph_of_another_block():
    class Normed(Block):
        def forward(self, x):
            return x + self.mlp(x.softmax(-1))

    def run(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    model, seen = Lambda(run, blocks=nn.ModuleList([Normed(), Normed()])), []
    model.blocks[0].mlp[0].register_forward_hook(lambda m, args, y: seen.append(len(seen)))
    model.blocks[1].mlp[0].register_full_backward_pre_hook(lambda m, dy: dy)
    prepared = fp8inductor.prepare(copy.deepcopy(model), STRICT)
    x = torch.randn(32, 64)
    actual, grad = step(prepared, x)
    torch.testing.assert_close(actual, step(model, x, grad)[0], atol=0.2, rtol=0.05)


def test_a_hook_that_reads_what_it_has_collected_stops_causing_compiles(calls):
    model, seen = fp8inductor.prepare(stack(), STRICT), {}

    def collect(module, args, y):
        seen[len(seen)] = y.detach()
        return y * len(seen)

    handle = model.layers[1].mlp.register_forward_hook(collect)
    x, graphs = torch.randn(4, 64), []
    with our_warnings() as said:
        for _ in range(7):
            actual = model(x)
            graphs.append(counters["stats"]["unique_graphs"])
    assert len(said) == 1 and "outside the graphs" in said[0]
    assert len(seen) == 7 and graphs[0] < graphs[2] and graphs[3] == graphs[6]
    seen.popitem()
    torch.testing.assert_close(actual, fp8inductor.unprepare(model)(x))
    assert model.layers[1].mlp._forward_hooks[handle.id] is collect
