"""`stats`, `monitor_every`, and switching precision in the middle of a run."""

import copy
import math
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8inductor
from fp8inductor.inspection import replay
from tests.helpers import Lambda, our_warnings
from tests.models import SIZES, checkpointed, linears, llama, tokens

pytestmark = pytest.mark.interpreted


def train(model, x):
    loss = model(x, labels=x).loss
    loss.backward()
    return loss.detach()


def sampled(model):
    found = fp8inductor.stats(model)
    return {k.removeprefix("fp8/sqnr/"): x for k, x in found.items() if k.startswith("fp8/sqnr/")}


def test_coverage_is_that_of_the_last_step(no_inductor):
    model = fp8inductor.prepare(llama(), exclude=["*.layers.1.mlp.*"])
    assert fp8inductor.stats(model) == {"fp8/coverage": 0}
    sizes = {name: model.get_submodule(name).weight.numel() for name in linears(model)}
    in_fp8 = [name for name in sizes if "layers" in name and ".1.mlp" not in name]
    share = sum(map(sizes.get, in_fp8)) / sum(sizes.values())
    for length in (16, 40, 24):
        train(model, torch.randint(96, (2, length)))
        assert fp8inductor.stats(model) == {"fp8/coverage": pytest.approx(share)}
    with torch.compiler.set_stance("force_eager"):
        with torch.no_grad():
            model(tokens())
        assert fp8inductor.stats(model)["fp8/coverage"] == pytest.approx(share)
        train(model, tokens())
    assert fp8inductor.stats(model)["fp8/coverage"] == 0


def test_a_head_that_a_fused_loss_reads_counts_against_coverage(no_inductor):
    whole, fused = (fp8inductor.prepare(llama()) for _ in range(2))
    train(whole, tokens())
    (fused.model(tokens()).last_hidden_state @ fused.lm_head.weight.T).sum().backward()
    assert fp8inductor.stats(fused) == pytest.approx(fp8inductor.stats(whole))


def test_stats_names_what_is_wrong_with_its_argument():
    with pytest.raises(ValueError, match="one prepared model, and this module holds 0"):
        fp8inductor.stats(llama())
    with pytest.raises(ValueError, match="number of steps or 0, not True"):
        fp8inductor.prepare(llama(), monitor_every=True)


@pytest.mark.parametrize(
    "case", [pytest.param("plain", marks=pytest.mark.slow), "checkpointed", "graphed"]
)
@pytest.mark.interpreted(but="cpu-plain")
def test_monitoring_changes_no_result(device, case):
    plain = llama(attention_dropout=0.2, use_cache=case == "plain").to(device).train()
    options = {"policy": "always", "mode": "reduce-overhead" if case == "graphed" else "default"}
    results, x = [], tokens().to(device)
    for every in (0, 2):
        model = copy.deepcopy(plain)
        model = checkpointed(model) if case == "checkpointed" else model
        model.model.embed_tokens.requires_grad_(device == "cpu")  # a GPU adds in any order
        calls = []
        model.model.layers[0].register_forward_hook(lambda *_, calls=calls: calls.append(0))
        fp8inductor.prepare(model, options, monitor_every=every)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(0)
        with our_warnings() as said:
            for _ in range(3):
                torch.compiler.cudagraph_mark_step_begin()
                with torch.autocast(device, torch.bfloat16):
                    train(model, x)
                optimizer.step()
                optimizer.zero_grad()
        results.append((model.state_dict(), torch.rand(1, device=device), len(calls)))
        assert not said
    torch.testing.assert_close(*results, rtol=0, atol=0)
    found = fp8inductor.stats(model)
    assert sampled(model).keys() == linears(model, "layers")
    assert 24 < found["fp8/worst_sqnr"] == min(sampled(model).values()) < 33
    assert 0 <= found["fp8/underflow"] < 0.01


class Stack(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 64), nn.ReLU(True), nn.Linear(64, 64))
            for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            is_plain = self.reentrant is None
            x = layer(x) if is_plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.interpreted
def test_every_nth_step_is_replayed_with_its_gradient(reentrant):
    plain, x = Stack(reentrant), torch.randn(48, 64, requires_grad=True)
    model = fp8inductor.prepare(copy.deepcopy(plain), monitor_every=3)
    fp8inductor.prepare(plain)
    counts, run = [], replay.Replay.run
    with mock.patch.object(replay.Replay, "run", autospec=True, side_effect=run) as spy:
        for _ in range(4):
            with torch.no_grad():
                model(x), plain(x)
            (model(x) + plain(x)).square().sum().backward()
            counts.append(spy.call_count)
    assert counts == [2, 2, 2, 4] and all(call.args[1] for call in spy.call_args_list)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_weight_that_the_graph_mutates_is_mutated_once(no_inductor):
    def decaying(self, x):
        with torch.no_grad():
            self.linear.weight.mul_(0.5)
        return self.linear(x)

    model = fp8inductor.prepare(Lambda(decaying, linear=nn.Linear(64, 64)), monitor_every=1)
    before = model.linear.weight.detach().clone()
    model(torch.randn(8, 64)).sum().backward()
    assert sampled(model) and torch.equal(model.linear.weight, before / 2)


@pytest.mark.parametrize("operand", ["input", "gradient"])
def test_an_outlier_is_named_once_and_excluding_its_site_is_the_remedy(operand):
    def block(self, x):
        b = self.b(x * self.gain) if operand == "input" else self.b(x) * self.gain
        return self.a(x) + b + self.c(x)

    model = Lambda(block, gain=torch.ones(64), **{x: nn.Linear(64, 64) for x in "abc"})
    fp8inductor.prepare(model, monitor_every=1)
    x = torch.randn(600, 64)

    def step():
        with our_warnings() as said:
            model(x).backward(torch.randn_like(x))
        return said

    assert step() == []
    model.gain.data[5] = 1e7
    (message,) = step()
    assert f"b is losing precision in FP8: the worst row or column of its {operand}" in message
    assert "with 'b' in `exclude`" in message and step() == []
    assert sampled(model)["b"] < 20 and fp8inductor.stats(model)["fp8/underflow"] > 0.1
    fp8inductor.prepare(model, monitor_every=1, exclude=["b"])
    assert step() == [] and sampled(model).keys() == {"a", "c"}


def test_the_first_non_finite_value_is_traced_without_a_backward_pass():
    model = fp8inductor.prepare(llama(num_hidden_layers=3), monitor_every=1)
    model.model.layers[1].post_attention_layernorm.weight.data[3] = math.inf
    with our_warnings() as said:
        model(tokens())
    assert said == [
        "fp8inductor: in step 1, the first non-finite value is in the input of "
        "model.layers.1.mlp.gate_proj"
    ]
    assert math.isnan(fp8inductor.stats(model)["fp8/worst_sqnr"])


def test_a_non_finite_gradient_is_traced():
    def block(self, x):
        return self.c((0 * self.b(self.a(x))).sqrt())

    model = Lambda(block, **{x: nn.Linear(64, 64) for x in "abc"})
    with our_warnings() as said:
        fp8inductor.prepare(model, monitor_every=1)(torch.randn(8, 64)).sum().backward()
    assert len(said) == 1 and said[0].endswith("is in the gradient of b")


@pytest.mark.interpreted
def test_experts_are_sampled():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=4, num_local_experts=4)
    model = transformers.MixtralForCausalLM(config).bfloat16()
    with our_warnings() as said:
        train(fp8inductor.prepare(model, monitor_every=1), tokens())
    experts = [x for name, x in sampled(model).items() if "experts" in name]
    assert not said and len(experts) == 2 and min(experts) > 22


def test_a_run_can_finish_in_compiled_bf16():
    model, x = fp8inductor.prepare(llama(), strict=True), tokens()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, x)
    optimizer.step()
    eager = copy.deepcopy(model)
    assert abs(train(model, x) - train(eager, x)) > 1e-5
    with our_warnings() as said:
        fp8inductor.prepare(model, exclude=["*"], strict=True)
        torch.testing.assert_close(train(model, x), train(eager, x))
    optimizer.step()
    assert train(model, x) < train(eager, x)
    assert not said and fp8inductor.stats(model) == {"fp8/coverage": 0}


def test_the_callback_logs_ahead_of_the_integrations(no_inductor, tmp_path):
    class Integration(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(dict(logs))

    seen, model = [], fp8inductor.prepare(llama(), monitor_every=1)
    args = transformers.TrainingArguments(
        tmp_path, max_steps=2, logging_steps=1, use_cpu=True, report_to="none", save_strategy="no"
    )
    data = [{"input_ids": x, "labels": x} for x in tokens()]
    callbacks = [Integration(), fp8inductor.StatsCallback()]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=callbacks)
    trainer.train()
    for logs in (seen[0], trainer.state.log_history[0]):
        assert "loss" in logs and logs["fp8/coverage"] > 0.9 and logs["fp8/worst_sqnr"] > 20


@pytest.mark.parametrize("case", ["scalars", "index"])
def test_a_graph_that_cannot_be_replayed_does_not_stop_the_job(no_inductor, case):
    def forward(self, x):
        y = self.linear(x)
        if case == "index":
            self.history.index_copy_(0, self.at, y.detach().mean()[None])
            self.at += 1
            return y
        loss = y.square().mean()
        torch._dynamo.graph_break()
        return 0.01 * loss

    model = Lambda(forward, linear=nn.Linear(64, 64))
    model.at, model.history = torch.zeros(1, dtype=torch.long), torch.zeros(1)
    with our_warnings() as said:
        fp8inductor.prepare(model, monitor_every=1)(torch.randn(16, 64)).sum().backward()
    assert ["cannot replay" in x for x in said] == [True] * (case == "index")
    assert ("fp8/worst_sqnr" in fp8inductor.stats(model)) == (case == "scalars")


def test_it_does_not_pass_for_a_hook_on_the_logits(no_inductor):
    model, x = fp8inductor.prepare(llama(), head="all", monitor_every=1), tokens()
    with our_warnings() as said:
        model(x, labels=x).loss.backward()
    assert not said and "fp8/sqnr/lm_head" in fp8inductor.stats(model)
