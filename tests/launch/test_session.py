"""Which of a script's modules `fp8inductor run` prepares. These tests share its process."""

import copy
import gc

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8inductor
from fp8inductor.compat import interception
from fp8inductor.launch.session import Session
from fp8inductor.runtime.prepared import owners
from tests.helpers import Lambda, our_warnings
from tests.models import checkpointed, in_fp8, linears, llama, tokens

pytestmark = pytest.mark.usefixtures("no_inductor")


@pytest.fixture(autouse=True)
def session(monkeypatch, tmp_path):
    gc.collect()  # an earlier test's model would pass for a policy
    monkeypatch.setattr(nn.Module, "_compiled_call_impl", None)
    monkeypatch.setattr(torch, "compile", torch.compile)
    session = Session({"recipe": "tensorwise"}, tmp_path)
    interception.install(lambda: session.consider)
    yield session
    session.close()


def prepared(module):
    return [owner.model for owner in owners(module)]


def train(model):
    x = tokens()
    model(x, labels=x).loss.backward()


def test_only_the_trained_model_is_prepared(session, capsys, tmp_path):
    model, encoder, teacher = llama(), llama(vocab_size=97), llama(vocab_size=98).eval()
    encoder.requires_grad_(False)(tokens())
    with torch.no_grad():
        teacher(tokens())
    assert not list(tmp_path.iterdir())
    model.get_input_embeddings()(tokens())
    with our_warnings() as said:
        assert in_fp8(train, model) == linears(model, "layers")
    train(model)
    assert (prepared(model), prepared(encoder), prepared(teacher), said) == ([model], [], [], [])
    assert capsys.readouterr().err.splitlines() == [
        "fp8inductor: prepared LlamaForCausalLM (2 blocks, tensorwise)",
        "fp8inductor: compiling the model, so the first steps take longer",
    ]
    assert len(list(tmp_path.iterdir())) == 1
    assert session.summary() == [
        "LlamaForCausalLM ran 93.0% of its last step's matmul FLOPs in FP8"
    ]


def test_a_model_that_is_evaluated_first_is_prepared_when_it_trains():
    model = llama(vocab_size=99).eval()
    with torch.no_grad():
        model(tokens())
    assert not prepared(model)
    assert in_fp8(train, model) == linears(model, "layers")


def test_a_reference_gets_the_policys_numerics_even_if_it_runs_first():
    policy, x = llama(), tokens()
    reference = copy.deepcopy(policy).requires_grad_(False).eval()
    with torch.no_grad():
        expected = reference(x).logits
    assert torch.equal(policy(x).logits, expected)
    assert prepared(policy) and prepared(reference)


@pytest.mark.parametrize("how", ["wrapper", "in place", "blocks", "function"])
def test_a_script_may_compile_by_itself(how, capsys):
    model = checkpointed(llama())
    expected, call = linears(model, "layers"), model
    if how == "wrapper":
        call = torch.compile(model)
    elif how == "in place":
        model.compile()
    elif how == "blocks":
        model.model.layers = nn.ModuleList(map(torch.compile, model.model.layers))
    else:
        call = torch.compile(lambda x, labels: model(x, labels=labels))
    with our_warnings() as said:
        found = in_fp8(train, call)
    assert not said and len(found) == len(expected)
    assert ("in place of the script's torch.compile" in capsys.readouterr().err) == (
        how == "wrapper"
    )


def test_a_model_whose_forward_is_called_directly_keeps_its_head(capsys):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2))
    model = Lambda(
        lambda self, x: self.head(self.blocks[1](self.blocks[0](self.stem(x)))),
        stem=nn.Sequential(nn.Linear(8, 64)),
        blocks=blocks,
        head=nn.Linear(64, 64),
    )
    model.forward(torch.randn(4, 8))
    assert fp8inductor.stats(model)["fp8/coverage"] == pytest.approx(2 / 3)
    assert prepared(model) == [model] and capsys.readouterr().err.count("prepared") == 1


def test_adapters_that_are_added_later_are_prepared_with_their_model(session):
    model = llama()
    train(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
    train(adapted)
    assert prepared(adapted) == [adapted] and len(session.summary()) == 1


def test_a_scripts_own_prepare_wins():
    model = fp8inductor.prepare(llama(), recipe="rowwise")
    outer = Lambda(lambda self, x: F.relu(self.model(x).logits), model=model)
    outer(tokens())
    assert [owner.options.recipe for owner in owners(outer)] == ["rowwise"]


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2)))


@pytest.mark.parametrize(
    "capture",
    [
        torch.jit.trace,
        lambda model, _: torch.jit.script(model),
        lambda model, _: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["trace", "script", "fx", "export"],
)
def test_a_trained_model_can_be_captured(capture, session):
    model, x = stack(), torch.randn(16, 64)
    expected = model(x)
    with torch.no_grad():
        assert torch.equal(capture(model, x).forward(x), expected)
    assert prepared(model) == [model] and len(session.summary()) == 1


def test_lazy_and_partly_compiled_models_are_prepared():
    model = nn.Sequential(nn.LazyLinear(64), torch.compile(nn.GELU()), stack())
    for _ in range(2):
        model(torch.randn(16, 64))
    assert prepared(model) == [model]


def test_a_model_that_prepare_declines_still_runs():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = convert_to_float8_training(stack(), config=Float8LinearConfig(emulate=True))
    with our_warnings() as said:
        model(torch.randn(16, 64))
    assert not prepared(model) and ["torchao" in x for x in said] == [True]


def test_each_model_of_a_lightning_module_is_prepared():
    mlp, head = (nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2))
    module = Lambda(None, mlp=mlp, blocks=stack(), head=head, training_step=None)
    head(module.blocks(mlp(torch.randn(16, 64))))
    assert prepared(module) == [mlp, module.blocks]
