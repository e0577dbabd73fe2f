import copy
import functools
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8inductor
from fp8inductor.core import diagnostics
from fp8inductor.core.diagnostics import Fp8DidNotRunError
from tests.distributed import ranks
from tests.helpers import Lambda, assert_close, error, fp8, our_warnings
from tests.models import SIZES, checkpointed, in_fp8, linears, llama, tokens


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def stack(count=3, **others):
    def forward(self, x):
        for module in (*self.layers, *(getattr(self, name) for name in others)):
            x = module(x)
        return x

    return Lambda(forward, layers=nn.ModuleList(Block() for _ in range(count)), **others)


def graphs_compiled_by(call, *inputs):
    before = counters["stats"]["unique_graphs"]
    names = in_fp8(call, *inputs)
    return counters["stats"]["unique_graphs"] - before, names


@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(64, 64), lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh())]
)
@pytest.mark.interpreted
def test_a_model_without_blocks_is_compiled_whole(device, build):
    model = build().to(device)
    prepared = fp8inductor.prepare(copy.deepcopy(model), {"policy": "always"})
    assert_close(model, torch.randn(48, 64, device=device), compiled=prepared)


def test_torchs_own_blocks(no_inductor):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = fp8inductor.prepare(nn.TransformerEncoder(layer, 3))
    with our_warnings() as said:
        graphs, names = graphs_compiled_by(model, torch.randn(2, 8, 64, requires_grad=True))
    assert (graphs, said) == (1, [])
    assert names >= linears(model, "linear") | {"layers.2.self_attn"}


def test_full_names_cost_one_graph_for_each_plan(no_inductor):
    model = stack(24)
    assert fp8inductor.prepare(model, {"exclude": ["layers.0.*", "layers.1?.down"]}) is model
    with our_warnings() as said:
        graphs, names = graphs_compiled_by(model, torch.randn(8, 64))
    left = {"layers.0.up", "layers.0.down", *(f"layers.{n}.down" for n in range(10, 20))}
    assert (graphs, names, said) == (3, linears(model) - left, [])


def test_a_pattern_for_each_block_stays_within_the_recompile_limit(no_inductor):
    model = stack(10)
    fp8inductor.prepare(model, {"exclude": [f"layers.{n}.up" for n in range(10)], "strict": True})
    assert in_fp8(model, torch.randn(8, 64)) == linears(model, "down")


def test_a_pattern_that_matches_nothing_is_named():
    with our_warnings() as said:
        fp8inductor.prepare(stack(), {"exclude": ["up", "*.down"], "include": ["layers.7.*"]})
    assert len(said) == 2
    assert "'layers.7.*' matches no linear" in said[0] and "'up' matches no linear" in said[1]


def test_a_linear_outside_the_blocks_is_named_unless_a_pattern_decides(no_inductor):
    def run(**options):
        model = stack(extra=nn.Linear(64, 64), head=nn.Linear(64, 64))
        with our_warnings() as said:
            names = in_fp8(fp8inductor.prepare(model, options), torch.randn(8, 64))
        return names - linears(model, "layers"), said

    assert run(include=["extra", "head"]) == ({"extra", "head"}, [])
    assert run(exclude=["extra"]) == (set(), [])
    _, (message,) = run()
    assert "extra never reaches the backend" in message
    diagnostics.forget_warnings()
    assert run(strict=True)[1] == [message]  # high precision is the plan for it


def test_a_linear_that_dynamo_skips_is_named(no_inductor):
    model = stack()
    for block in model.layers:
        block.up = Lambda(torch.compiler.disable(lambda self, x: self.inner(x)), inner=block.up)
    with our_warnings() as said:
        fp8inductor.prepare(model)(torch.randn(8, 64))
    (message,) = said
    assert "layers.*.up.inner never reaches the backend" in message


def test_a_second_compile_that_takes_over_is_noticed(no_inductor):
    model = torch.compile(fp8inductor.prepare(stack()), backend="eager")
    with our_warnings() as said:
        names = in_fp8(model, torch.randn(8, 64))
    assert names or "ran without the FP8 backend" in said[0]


def test_an_included_weight_that_is_not_reached_is_named():
    model = stack()
    model.mixer = nn.Parameter(torch.randn(64, 64))
    with pytest.raises(Fp8DidNotRunError, match="mixer is included, but"):
        fp8inductor.prepare(model, {"include": ["mixer"], "strict": True})


def _fused_loss(hidden, weight, x):
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), x.flatten())


def _loss_from_the_weight(model, x, loss=_fused_loss):
    return loss(model.model(x).last_hidden_state, model.lm_head.weight, x)


@pytest.mark.parametrize("head", ["trained", "tied", "frozen"])
def test_an_included_head_that_the_loss_goes_around_is_named(no_inductor, head):
    model = llama(tie_word_embeddings=head == "tied")
    model.lm_head.requires_grad_(head != "frozen")
    fp8inductor.prepare(model, {"include": ["lm_head"], "strict": True})
    with torch.no_grad():
        model(tokens())  # an evaluation that calls the head says nothing about training
    with pytest.raises(
        Fp8DidNotRunError, match=r"lm_head is included .*, but the step never called"
    ):
        _loss_from_the_weight(model, tokens()).backward()


def test_a_forward_that_goes_around_its_head_is_named_at_once(no_inductor):
    model = llama()
    model.forward = lambda x: {"loss": _loss_from_the_weight(model, x)}
    with our_warnings() as said, torch.no_grad():
        fp8inductor.prepare(model, {"include": ["lm_head"]})(tokens())
    (message,) = said
    assert "lm_head is included" in message and "the step never called" in message


def test_an_included_linear_may_run_late_or_sit_out(no_inductor):
    def run(step):
        torch.compiler.reset()
        model = stack(2)
        model.lm_head, model.spare = nn.Linear(64, 96), nn.Linear(64, 64)
        fp8inductor.prepare(model, {"include": ["lm_head", "spare"], "strict": True})
        return in_fp8(lambda: step(model, model(torch.randn(8, 64))).sum().backward())

    assert len(run(lambda model, hidden: model.lm_head(hidden))) == 5
    loss = fp8(lambda x, weight: F.linear(x, weight))
    assert len(run(lambda model, hidden: loss(hidden, model.lm_head.weight))) == 5
    with pytest.raises(Fp8DidNotRunError, match="spare is included"):
        run(lambda model, hidden: model.lm_head(hidden @ model.spare.weight))


@pytest.mark.parametrize("strict_export", [False, True])
@pytest.mark.parametrize("build", [lambda: stack(2, extra=nn.Linear(64, 64)), Block])
def test_export_gives_the_plain_model(no_inductor, build, strict_export):
    plain, x = build(), torch.randn(8, 64)
    model = fp8inductor.prepare(copy.deepcopy(plain), {"include": ["*"], "strict": True})
    with our_warnings() as said:
        exported = torch.export.export(model, (x,), strict=strict_export)
    assert torch.equal(exported.module()(x), plain(x))
    assert said == []
    assert in_fp8(model, x) == linears(model)


def test_a_replica_does_not_run_the_originals_weights():
    replica = fp8inductor.prepare(stack())._replicate_for_data_parallel()
    with pytest.raises(RuntimeError, match="DataParallel"):
        replica(torch.randn(8, 64))


def test_the_nested_tensors_of_torchs_encoder(no_inductor):
    plain = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
    ).eval()
    model, x = fp8inductor.prepare(copy.deepcopy(plain)), torch.randn(2, 8, 64)
    mask = {"src_key_padding_mask": torch.arange(8) >= torch.tensor([[8], [5]])}
    with torch.no_grad(), our_warnings() as said:
        model(x)
        torch.testing.assert_close(model(x, **mask), plain(x, **mask))
    assert any("nested tensors" in message for message in said)


def test_patterns_and_heads_survive_an_adapter(no_inductor):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"])
    model = peft.get_peft_model(llama(), lora)
    with our_warnings() as said:
        names = in_fp8(fp8inductor.prepare(model, {"exclude": ["*.q_proj"]}), tokens())
    assert (len(names), said) == (12, [])


def test_bad_arguments():
    with pytest.raises(TypeError, match="not function"):
        fp8inductor.prepare(lambda x: x)
    with pytest.raises(TypeError, match="the model itself"):
        fp8inductor.prepare(torch.compile(stack()))
    with pytest.raises(ValueError, match="rowwise"):
        fp8inductor.prepare(stack(), {"recipe": "rowise"})


def test_copies_are_plain_models(no_inductor):
    model = fp8inductor.prepare(nn.Sequential(Block(), Block()))
    x = torch.randn(8, 64)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert in_fp8(other, x) == set()
        assert in_fp8(fp8inductor.prepare(other), x) == linears(model)
        torch.compiler.reset()


@pytest.mark.interpreted
def test_checkpoints_ties_and_generation(tmp_path):
    plain = llama(tie_word_embeddings=True, use_cache=True).eval()
    model = fp8inductor.prepare(copy.deepcopy(plain), {"strict": True})
    prompt, settings = tokens(), {"output_logits": True, "return_dict_in_generate": True}
    expected, actual = (m.generate(prompt, max_new_tokens=2, **settings) for m in (plain, model))
    assert actual.sequences.shape == (2, 18)
    assert 0.001 < error(actual.logits[0], expected.logits[0]) < 0.1

    assert list(model.state_dict()) == list(plain.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(prompt).logits, plain(prompt).logits)


@pytest.mark.parametrize("route", ["prepare", "enable"])
def test_gradient_checkpointing_hides_no_layer(no_inductor, route):
    model = checkpointed(llama())
    if route == "prepare":
        names = in_fp8(fp8inductor.prepare(model), tokens())
    else:
        with fp8inductor.enable():
            names = in_fp8(torch.compile(model), tokens())
    assert names == linears(model, "layers")


@pytest.fixture
def uncompiled_attention(monkeypatch):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setitem(functions, "sdpa", torch.compiler.disable(functions["sdpa"]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_around_a_graph_break(no_inductor, uncompiled_attention, reentrant):
    model = checkpointed(llama(), use_reentrant=reentrant)
    fp8inductor.prepare(model, {"exclude": ["*.1.mlp.up_proj"], "strict": True})
    names = in_fp8(lambda: model(tokens()).logits.sum().backward())  # strict holds in backward too
    in_forward = {name for name in names if name.startswith("model.")}
    assert in_forward == linears(model, "layers") - {"model.layers.1.mlp.up_proj"}


class BrokenLayer(transformers.GradientCheckpointingLayer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return torch.compiler.disable(torch.tanh)(self.linear(x.flatten(0, 1)).view_as(x).sin())


@pytest.mark.interpreted
def test_a_checkpoint_with_a_graph_break_saves_memory_and_changes_no_gradient():
    def step(checkpoints):
        """Two lengths before one backward pass, so that a dynamic graph comes in between."""
        torch.compiler.reset()
        torch.manual_seed(0)
        model, saved = nn.Sequential(BrokenLayer(), BrokenLayer()), []
        for layer in model:
            layer.gradient_checkpointing = checkpoints
            layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)
        fp8inductor.prepare(model, {"policy": "always", "strict": True})
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            outputs = [model(torch.randn(2, n, 64, requires_grad=True)) for n in (16, 9)]
        torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])
        return [p.grad for p in model.parameters()], sum(x.nbytes for x in saved)

    (actual, saved), (expected, saved_without) = step(True), step(False)
    torch.testing.assert_close(actual, expected)
    assert saved < saved_without / 2


@pytest.mark.parametrize("graph_break", [False, True])
def test_checkpointed_layers_still_give_their_router_logits(no_inductor, request, graph_break):
    if graph_break:
        request.getfixturevalue("uncompiled_attention")
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, use_cache=False)
    plain, x = checkpointed(transformers.MixtralForCausalLM(config).bfloat16()), tokens()
    model, gradients = fp8inductor.prepare(copy.deepcopy(plain), {"strict": True}), []

    def step(model):
        model(x, output_router_logits=True).aux_loss.backward()
        gradients.append(torch.cat([layer.mlp.gate.weight.grad for layer in model.model.layers]))

    assert len(in_fp8(step, model)) == 10
    step(plain)
    assert error(*gradients) < 0.02


def test_gradient_checkpointing_under_the_plain_backend_is_not_silent(no_inductor):
    model = checkpointed(llama())
    with our_warnings() as said:
        names = in_fp8(fp8(model), tokens())
    assert names == linears(model, "layers") or "fp8inductor.prepare" in said[0]


@pytest.mark.parametrize("route", [fp8inductor.prepare, fp8])
def test_a_model_that_torchao_has_converted_is_left_alone(no_inductor, route):
    model, config = stack(1), Float8LinearConfig(emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "up" in name)
    with our_warnings() as said:
        assert in_fp8(route(model), torch.randn(16, 64)) == set()
    (message,) = said
    assert "torchao" in message and "`mixed_precision` to bf16" in message


def _under_fsdp(device):
    def run(order):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = stack(2, head=nn.Linear(64, 64)).to(device)
        options = {"policy": "always", "exclude": ["layers.1.up"]}
        gathering = options | {"fp8_all_gather": True}
        steps = {
            "shard": lambda: [fully_shard(module) for module in (*model.layers, model)],
            "prepare": lambda: fp8inductor.prepare(model, gathering),
            "compile": lambda: fp8inductor.prepare(model, options),
            "forget": lambda: [m.compile(backend="fp8", options=gathering) for m in model.layers],
        }
        with our_warnings() as said:
            for name in order:
                steps[name]()
            with ranks.recorded_weight_gathers() as gathers:
                y = model(torch.randn(16, 64, device=device))
            y.sum().backward()
        return y.detach(), gathers, said

    orders = ["compile"], ["shard", "prepare"], ["prepare", "shard"], ["forget", "shard"]
    return [run(order) for order in orders]


def _around_ddp(device):
    model = fp8inductor.prepare(DistributedDataParallel(stack(2)), {"exclude": ["layers.0.*"]})
    return in_fp8(model, torch.randn(8, 64))


@pytest.mark.interpreted
def test_names_are_those_of_the_model_inside_ddp():
    assert ranks.run(_around_ddp, 1) == [{"module.layers.1.up", "module.layers.1.down"}]


@pytest.mark.interpreted
def test_fp8_all_gather_whether_the_trainer_shards_first_or_last(device):
    alone, first, last, forgotten = ranks.run(_under_fsdp, 2, device=device)[0]
    head, *blocks = forgotten[1]
    for y, gathers, said in (first, last):
        assert error(y, alone[0]) < 1e-3
        assert said == []
        assert gathers[0] == head
        assert gathers[1] < 0.3 * blocks[0] and 0.6 * blocks[1] < gathers[2] < 0.7 * blocks[1]
    assert "gathered in high precision" in forgotten[2][0]
