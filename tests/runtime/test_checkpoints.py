"""A block is compiled together with its checkpoint, wherever transformers puts that."""

import copy
import functools
import pickle

import peft
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.compat import monkeypatches
from tests.distributed import ranks
from tests.helpers import error
from tests.models import checkpointed, llama, tokens

OPTIONS = {"policy": "always", "strict": True}


class Layer(nn.Module):
    """Checkpoints its whole call, as the layers of transformers 5.17 do."""

    gradient_checkpointing = False

    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(64, 256, bias=False), nn.Linear(256, 64, bias=False)
        self.dropout = nn.Dropout(dropout)

    def __call__(self, *args, **kwargs):
        call = functools.partial(super().__call__, **kwargs)
        if self.gradient_checkpointing:
            return self._gradient_checkpointing_func(call, *args)
        return call(*args)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).sin()))


def enable(model, reentrant=False):
    for layer in model:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=reentrant)
    return model


def gemms_of(loss):
    """How many FP8 GEMMs run in `loss()` and its backward pass."""
    gemms = []

    def count(module, _):
        calls = [x for x in module.graph.nodes if x.op == "call_function"]
        nodes = [x for x in calls if "scaled_mm" in str(x.target)]
        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_function(lambda: gemms.extend(nodes))
        module.recompile()

    with monkeypatches.stop_before_codegen(count):
        loss().backward()
    return len(gemms)


def run(model):
    torch.manual_seed(1)
    return model(torch.randn(32, 64, requires_grad=True)).square().sum()


def gradients(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


@pytest.mark.parametrize("enabled", ["before", "after"])
def test_the_last_gemm_is_not_recomputed_and_only_inputs_are_saved(enabled):
    model = nn.Sequential(Layer(), Layer())
    plain = copy.deepcopy(model)
    fp8inductor.prepare(enable(model) if enabled == "before" else model, OPTIONS)
    if enabled == "after":
        enable(model)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        gemms = gemms_of(lambda: run(model))
    run(plain).backward()
    assert gemms == 2 * (2 + 1 + 4)
    # Vectors are amaxes.
    activations = [x for x in saved if not isinstance(x, nn.Parameter) and min(x.shape) > 1]
    assert [x.shape for x in activations] == [(32, 64)] * 3  # the last is the loss's
    assert error(gradients(model), gradients(plain)) < 0.1


@pytest.mark.parametrize("reason", ["reentrant", "hook"])
def test_a_checkpoint_that_cannot_move_recomputes_the_whole_call(reason):
    model, calls = enable(nn.Sequential(Layer(), Layer()), reason == "reentrant"), []
    if reason == "hook":
        for layer in model:
            layer.register_forward_pre_hook(torch.compiler.disable(lambda *_: calls.append(1)))
    fp8inductor.prepare(model, OPTIONS)
    assert gemms_of(lambda: run(model)) == 2 * (2 + 2 + 4)
    assert len(calls) == (4 if reason == "hook" else 0)


@pytest.mark.slow  # Inductor's random ops ignore their seeds unless they are compiled
def test_the_recomputation_drops_the_same_elements(device):
    model = enable(nn.Sequential(Layer(0.5), Layer(0.5))).to(device)
    fp8inductor.prepare(model, OPTIONS)
    x = torch.randn(32, 64, device=device, requires_grad=True)
    branch = model[0](x) - x
    branch.backward(branch.detach())
    # The branch is linear in this weight, so the two agree only if both passes had one mask.
    weight = model[0].down.weight
    assert error((weight * weight.grad).sum(), branch.square().sum()) < 0.05


def test_a_copy_has_torchs_own_checkpoint():
    model = fp8inductor.prepare(enable(nn.Sequential(Layer(), Layer())))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        found = other[0]._gradient_checkpointing_func
        assert (found.func, found.keywords) == (checkpoint, {"use_reentrant": False})


@pytest.mark.parametrize("adapters", [False, True])
def test_a_llama_recomputes_all_but_its_down_projection(adapters):
    def step(checkpoints):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, x = llama(), tokens()
        if adapters:
            lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model, lora)
            model.enable_input_require_grads()
        fp8inductor.prepare(model, OPTIONS | {"exclude": ["*.self_attn.*", "*.gate_proj"]})
        if checkpoints:
            checkpointed(model, use_reentrant=False)

        def loss():
            states = model(x, output_hidden_states=True).hidden_states
            assert len(states) == 3
            return sum(state.sin().sum() for state in states)

        gemms = gemms_of(loss)
        found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return gemms, torch.cat(found)

    (gemms, actual), (without, expected) = step(True), step(False)
    assert gemms - without == 2  # each layer's up_proj
    assert error(actual, expected) < 0.01


def _data_parallel(device, kind):
    torch.manual_seed(0)
    model = enable(nn.Sequential(Layer(), Layer()))
    plain = copy.deepcopy(model)
    for module in (*model, model) if kind == "fsdp2" else ():
        fully_shard(module)
    fp8inductor.prepare(model, OPTIONS)
    wrapped = DistributedDataParallel(model) if kind == "ddp" else model
    gemms = gemms_of(lambda: run(wrapped))
    run(plain).backward()
    whole = torch.cat([ranks.whole(x.grad).flatten() for x in model.parameters()])
    return gemms, error(whole, gradients(plain))


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("kind", ["fsdp2", "ddp"])
def test_under_data_parallelism(kind):
    for gemms, difference in ranks.run(_data_parallel, 2, kind):
        assert gemms == 2 * (2 + 1 + 4) and difference < 0.1
