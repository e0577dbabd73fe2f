"""The life of a prepared model: its options, its removal, changes to it, and interrupts."""

import copy
import gc
import sys
import traceback
import types
import weakref
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8inductor
from fp8inductor.compat import inductor, monkeypatches
from fp8inductor.core.diagnostics import Fp8DidNotRunError
from fp8inductor.distributed.shards import Shard
from tests.distributed import ranks
from tests.helpers import Lambda, error, our_warnings
from tests.models import checkpointed, in_fp8, linears, llama, tokens
from tests.runtime.test_plain_losses import Gpt, viewed
from tests.runtime.test_prepare import stack

PACKAGE = str(Path(fp8inductor.__file__).parent)


def train(model, x):
    model(x, labels=x).loss.backward()


def test_keywords_win_and_a_second_call_replaces_the_first(no_inductor):
    model, x = stack(2), torch.randn(8, 64)
    fp8inductor.prepare(model, {"exclude": ["*.down"]}, exclude=["*.up"])
    assert in_fp8(model, x) == linears(model, "down")
    assert in_fp8(fp8inductor.prepare(model), x) == linears(model)
    with pytest.raises(ValueError, match="Did you mean 'recipe'"):
        fp8inductor.prepare(model, recipes="rowwise")
    with pytest.raises(TypeError, match="options must be a dict, not str"):
        fp8inductor.prepare(model, "rowwise")
    torch.compiler.reset()
    assert in_fp8(model, x) == linears(model)  # a refused call has changed nothing


def _state(model):
    def contents(value):
        return dict(value) if isinstance(value, dict) else value

    modules = [{k: contents(v) for k, v in vars(x).items()} for x in model.modules()]
    return modules, [dict(x._post_accumulate_grad_hooks or {}) for x in model.parameters()]


@pytest.mark.interpreted
def test_unprepare_leaves_nothing_behind():
    model, x = checkpointed(llama()), tokens()
    expected, before = model(x).logits, _state(model)
    train(fp8inductor.prepare(model, cache_weights=True, head="all", policy="always"), x)
    assert not torch.equal(model(x).logits, expected)
    assert fp8inductor.unprepare(model) is model
    assert _state(model) == before and torch.equal(model(x).logits, expected)
    assert fp8inductor.unprepare(model) is model


def test_unprepare_after_adapters_are_merged(no_inductor):
    adapted = fp8inductor.prepare(peft.get_peft_model(llama(), peft.LoraConfig()))
    merged = adapted.merge_and_unload()
    with pytest.raises(ValueError, match="only part of a prepared model"):
        fp8inductor.unprepare(merged.model.layers[0])
    assert not in_fp8(fp8inductor.unprepare(merged), tokens())


def test_a_trained_model_is_freed(no_inductor):
    model = fp8inductor.prepare(llama())
    train(model, tokens())
    weights = [weakref.ref(x) for x in model.parameters()]
    del model
    torch.compiler.reset()
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_a_copy_of_a_parametrized_head_is_plain(no_inductor):
    model, x = Gpt(viewed), tokens()
    nn.utils.parametrizations.weight_norm(model.lm_head)
    expected = model(x)[0]
    twin = copy.deepcopy(fp8inductor.prepare(model))
    model.lm_head.parametrizations.weight.original0.data.zero_()
    assert torch.equal(twin(x)[0], expected)


def test_an_error_in_prepare_leaves_the_plain_model():
    model = stack()
    model.mixer = nn.Parameter(torch.randn(64, 64))
    before = _state(model)
    with pytest.raises(Fp8DidNotRunError):
        fp8inductor.prepare(model, include=["mixer"], strict=True)
    assert _state(model) == before


def test_a_traceback_has_three_of_our_frames_above_a_blocks_graph(monkeypatch):
    stacks = []

    def compile(graph, *_):
        return lambda *inputs: stacks.append(traceback.extract_stack()) or graph(*inputs)

    monkeypatch.setattr(inductor, "run", compile)
    fp8inductor.prepare(llama(use_cache=True))(tokens())
    assert [sum(x.filename.startswith(PACKAGE) for x in stack) for stack in stacks] == [3, 3]


def test_a_compiler_around_the_model_is_noticed(no_inductor):
    model = fp8inductor.prepare(stack(), strict=True)
    step = torch.compile(lambda x: model(x).sum(), backend="eager")
    with pytest.raises(Fp8DidNotRunError, match="ran without the FP8 backend"):
        step(torch.randn(8, 64)).backward()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.interpreted
def test_the_vocabulary_may_grow_after_a_step(tied):
    model = fp8inductor.prepare(llama(tie_word_embeddings=tied), head="all", strict=True)
    gc.disable()  # a collection would hide autograd's stale nodes
    try:
        train(model, tokens())
        model.zero_grad()
        model.resize_token_embeddings(112, mean_resizing=False)
        assert "lm_head" in in_fp8(train, model, tokens() + 16)
    finally:
        gc.enable()
    assert model.lm_head.weight.grad[96:].any()


@pytest.mark.interpreted
def test_retain_graph_after_an_ordinary_step():
    model, x = fp8inductor.prepare(llama()), tokens()
    train(model, x)
    weight = model.model.layers[0].mlp.up_proj.weight
    once, loss = weight.grad.clone(), model(x, labels=x).loss
    loss.backward(retain_graph=True)
    loss.backward()
    assert error(weight.grad, 3 * once) < 1e-5


def test_an_interrupt_leaves_nothing_changed(no_inductor):
    """It comes at each of our lines in turn, up to the first block's graph."""
    model, x = fp8inductor.prepare(checkpointed(llama())), tokens()
    train(model, x)

    def state():
        tracer = torch._C._dynamo.eval_frame.get_eval_frame_callback()
        modes = torch._C._len_torch_function_stack()
        return _state(model), torch._dynamo.config.get_config_copy(), modes, tracer

    def interrupt(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(PACKAGE) or lines < 0:
            return None
        if frame.f_code.co_filename.endswith("runs.py") and "compiled" in frame.f_code.co_freevars:
            lines = -1
        elif event == "line" and (lines := lines + 1) == fatal:
            raise KeyboardInterrupt
        return interrupt

    before, fatal, lines = state(), 0, 0
    while lines >= 0:
        fatal, lines = fatal + 1, 0
        sys.settrace(interrupt)
        try:
            model(x, labels=x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert state() == before, fatal
    assert fatal > 50


def test_what_is_planned_in_high_precision_is_no_failure(no_inductor):
    lora = peft.LoraConfig(r=32, target_modules=["q_proj", "lm_head"])
    with our_warnings() as said:
        train(fp8inductor.prepare(peft.get_peft_model(llama(), lora), strict=True), tokens())
    assert not said
    model = fp8inductor.prepare(llama(use_cache=True), strict=True, target="h100")
    with our_warnings() as said:
        model.generate(tokens(), max_new_tokens=2)
    assert len(said) == 1 and "too small to gain" in said[0]


def test_the_linears_outside_the_blocks_share_one_warning(no_inductor):
    model = stack(**{name: nn.Linear(64, 64) for name in ("time", "text", "out")})
    with our_warnings() as said:
        fp8inductor.prepare(model, strict=True)(torch.randn(8, 64))
    (message,) = said
    assert "time never reaches" in message and "like text, out" in message


@pytest.mark.parametrize("config", [peft.LoHaConfig, peft.LoKrConfig])
def test_the_base_linears_of_other_adapters_run_in_fp8(no_inductor, config):
    model = peft.get_peft_model(llama(), config(target_modules=["q_proj", "up_proj"]))
    with our_warnings() as said:
        names = in_fp8(train, fp8inductor.prepare(model), tokens())
    assert names >= linears(model, "layers"), said


def test_only_our_backend_traces_a_parameters_type_differently(no_inductor, monkeypatch):
    def scaled(x):
        return x * (2 if type(weight).__module__.startswith("torch.") else 3)

    weight, folded = nn.Parameter(torch.ones(1)), []
    create = monkeypatches.ConstantVariable.create
    counting = types.SimpleNamespace(create=lambda x: folded.append(x) or create(x))
    monkeypatch.setattr(monkeypatches, "ConstantVariable", counting)
    assert torch.compile(scaled, backend="eager")(weight) == 2 and not folded
    torch.compiler.reset()
    assert torch.compile(scaled, backend="fp8", fullgraph=True)(weight) == 2
    assert folded or torch.__version__ < "2.13"  # 2.11 traces it by itself


def test_reading_the_logits_keeps_the_loss_fused(monkeypatch):
    def loss(logits, y):
        assert len(logits) == 2 and not logits.is_cuda
        accuracy = (logits.argmax(-1) == logits.detach()[..., :50].max(-1).indices).float().mean()
        return viewed(logits, y) + accuracy

    seen = []
    monkeypatch.setattr(inductor, "run", lambda gm, *_: seen.append(gm.code) or gm.forward)
    fp8inductor.prepare(Gpt(loss), head="backward", policy="always")(tokens())
    assert any("cross_entropy" in code and "linear" in code for code in seen)


class Mixture(nn.Module):
    def __init__(self, router):
        super().__init__()
        self.router_name = router
        self.add_module(router, nn.Linear(64, 48))
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    def forward(self, x):
        scores = F.softmax(getattr(self, self.router_name)(x).topk(2).values, -1)
        return sum(scores[:, at, None] * expert(x) for at, expert in enumerate(self.experts))


def mixtures(router):
    return Lambda(lambda s, x: s.layers(x), layers=nn.Sequential(Mixture(router), Mixture(router)))


@pytest.mark.parametrize("router", ["gating", "only_its_top_k_tells"])
def test_a_router_trains_and_is_exported_in_high_precision(no_inductor, tmp_path, router):
    model = fp8inductor.prepare(mixtures(router))
    assert in_fp8(model, torch.randn(8, 64)) == linears(model, "experts")
    fp8inductor.export(model, tmp_path)
    cast = {key for key, x in load_file(tmp_path / "model.safetensors").items() if x.itemsize == 1}
    assert cast == {f"{name}.weight" for name in linears(model, "experts")}


def _gathered(device):
    def in_fp8():
        return {names[x.owners[0][0]] for x in Shard.all_in(model) if x.in_fp8}

    model = fully_shard(mixtures("gating"))
    names = {module: name for name, module in model.named_modules()}
    gathered = fp8inductor.prepare(model, fp8_all_gather=True) and in_fp8()
    assert gathered == linears(model, "experts")
    assert fp8inductor.unprepare(model) and not in_fp8()
    fp8inductor.prepare(model, fp8_all_gather=True).unshard()
    with pytest.raises(RuntimeError, match="already gathered"):
        fp8inductor.unprepare(model)


def test_a_router_is_gathered_in_high_precision_and_unprepare_ends_the_fp8_gather():
    ranks.run(_gathered, 2, fake_ranks=[0])


def test_a_copy_has_no_owner(no_inductor, tmp_path):
    model = fp8inductor.prepare(stack(2), exclude=["*.up"])
    for name, each in {"own": model, "copy": copy.deepcopy(model)}.items():
        fp8inductor.export(each, tmp_path / name)
    own, copied = (load_file(tmp_path / x / "model.safetensors") for x in ("own", "copy"))
    assert [x["layers.0.up.weight"].itemsize for x in (own, copied)] == [4, 1]


def test_it_says_once_that_it_is_compiling(no_inductor, capsys):
    model = fp8inductor.prepare(llama())
    with torch.compiler.set_stance("force_eager"):
        model(tokens())
    assert not capsys.readouterr().err
    for _ in range(2):
        model(tokens())
    assert capsys.readouterr().err.count("fp8inductor: compiling the model") == 1
