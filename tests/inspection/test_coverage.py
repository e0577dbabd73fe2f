"""What `explain` counts, on models and steps of many kinds, and its estimate of the whole step."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fp8inductor
from fp8inductor.core import choices, options
from fp8inductor.inspection.explain import Example, FakeRun
from fp8inductor.inspection.fakes import CannotInspectError
from fp8inductor.reporting import records, tables
from tests.helpers import Lambda
from tests.models import SIZES, in_fp8, llama, tokens


@torch.library.custom_op("fp8inductor_test::fused_head", mutates_args=())
def _fused_head(x: torch.Tensor, w: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(x @ w.t(), labels)


_fused_head.register_fake(lambda x, w, labels: x.new_empty(()))

LOSSES = {"custom op": _fused_head, "uncompiled custom op": torch.compiler.disable(_fused_head)}
if hasattr(F, "linear_cross_entropy"):
    _CHUNKED = nn.LinearCrossEntropyOptions(allow_retain_graph=True)
    LOSSES["torch"] = F.linear_cross_entropy
    LOSSES["chunked"] = lambda *args: F.linear_cross_entropy(*args, options=_CHUNKED)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_head_inside_a_fused_loss_counts(loss):
    def forward(self, x, labels):
        return self.loss(self.body(x), self.proj.weight, labels)

    members = {"body": nn.Linear(64, 64), "proj": nn.Linear(64, 49 * 64)}
    model = Lambda(forward, loss=Lambda(lambda _, *args: LOSSES[loss](*args)), **members)
    report = fp8inductor.explain(model, torch.randn(8, 64, requires_grad=True), torch.arange(8))
    assert report.coverage == pytest.approx(0.02)


def test_an_op_that_hides_its_gemms_counts():
    model = Lambda(lambda s, x: s.b(s.a(x), x), a=nn.Linear(64, 64), b=nn.Bilinear(64, 64, 3))
    with torch.no_grad():
        assert fp8inductor.explain(model, torch.randn(8, 64)).coverage == pytest.approx(0.25)


def test_an_uncompiled_product_of_activations_counts():
    class Scores(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x @ x.t()

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    model = Lambda(lambda s, x: s.scores(s.body(x)), body=model, scores=Scores())
    report = fp8inductor.explain(model, torch.randn(192, 64, requires_grad=True))
    assert ([x.name for x in report.unreached], report.coverage) == (["scores"], 0.25)


def test_keyword_inputs_and_the_part_that_they_leave_out():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.text = nn.Linear(64, 64)
            self.tower = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64))

        def forward(self, x, *, image=None):
            return self.text(x if image is None else x + self.tower(image))

    model, x = Model(), torch.randn(8, 64)
    (note,) = fp8inductor.explain(model, x).notes
    assert note.endswith("do not use them: tower (6,144 weights)")
    report = fp8inductor.explain(model, x, kwargs={"image": torch.randn(8, 32)})
    assert (len(report.sites), report.notes) == (3, ())
    with pytest.raises(TypeError, match="kwargs must be a dict, not list"):
        fp8inductor.explain(model, x, kwargs=[x])


def test_sizes_that_are_computed_from_integer_inputs_are_the_real_ones():
    def forward(self, x, lengths):
        lengths[1:] += torch.tensor([1, 2])
        return [self.a(part) for part in x.split(lengths.tolist())]

    model, x, lengths = (
        Lambda(forward, a=nn.Linear(64, 64)),
        torch.randn(12, 64),
        torch.arange(2, 5),
    )
    report = fp8inductor.explain(model, x, lengths)
    assert ([site.shape[0] for site in report.sites], report.notes) == ([2, 4, 6], ())
    assert lengths.tolist() == [2, 3, 4]
    with pytest.raises(CannotInspectError, match="was given ones, and failed"):
        fp8inductor.explain(model, x, lengths.to("meta"))


def test_a_tensor_can_be_made_of_scalar_tensors():
    def forward(self, x, ids):
        return self.a(x[: torch.tensor([ids.max(), ids.min()]).sum().item()])

    model = Lambda(forward, a=nn.Linear(64, 64))
    (site,) = fp8inductor.explain(model, torch.randn(12, 64), torch.arange(2, 5)).sites
    assert site.shape[0] == 6


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_flex_attention_is_planned_with_gradients():
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device="cpu")
    model = Lambda(lambda s, x: flex_attention(s.a(x), x, x, block_mask=mask), a=nn.Linear(64, 64))
    x = torch.randn(1, 2, 256, 64)
    run = FakeRun(Example(model, (x,), {}), {"target": "h100", "policy": "always"})
    report, entries = run.explain()
    assert (report.coverage, report.graph_breaks) == (1, ())
    assert run.estimate(entries).attention > 0


def test_flex_attention_cannot_be_measured_on_a_cpu_and_one_line_says_so(cli):
    source = """
        from torch.nn.attention.flex_attention import flex_attention

        class Model(nn.Linear):
            def forward(self, x):
                return flex_attention(super().forward(x), x, x)

        def build():
            return Model(64, 64), (torch.randn(1, 1, 8, 64),)
    """
    result = cli("numerics model.py:build", source)
    assert result.status == 2
    assert "FlexAttention" in result.err and "Use a GPU" in result.err


def test_experts_in_fp32_get_a_report():
    sizes = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "use_cache": False}
    config = hf.Qwen3MoeConfig(
        **sizes, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    model = hf.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    report = fp8inductor.explain(model, tokens())
    experts = [site for site in report.sites if "experts" in site.name]
    assert [site.flops for site in experts] == [6 * 64 * 64 * 64, 6 * 64 * 64 * 32]
    assert all(site.converted for site in experts) and not report.unreached


_TEXT = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2}
_SPEECH = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
MEDIA = {
    "llava": (
        lambda: hf.LlavaConfig(
            text_config=_TEXT | {"model_type": "llama"},
            vision_config=SIZES | {"model_type": "clip_vision_model", "image_size": 64},
            image_token_id=95,
        ),
        "LlavaForConditionalGeneration",
        "vision_tower",
    ),
    "qwen2.5-vl": (
        lambda: hf.Qwen2_5_VLConfig(
            text_config=_TEXT | {"rope_parameters": {"mrope_section": [2, 3, 3]}},
            vision_config={"depth": 2, "hidden_size": 64, "num_heads": 4, "out_hidden_size": 64},
        ),
        "Qwen2_5_VLForConditionalGeneration",
        "visual.blocks",
    ),
    "whisper": (
        lambda: hf.WhisperConfig(**_SPEECH, encoder_attention_heads=4, decoder_attention_heads=4),
        "WhisperForConditionalGeneration",
        "encoder",
    ),
}


@pytest.mark.parametrize("family", [pytest.param(x, marks=pytest.mark.slow) for x in MEDIA])
def test_models_of_images_and_audio_are_given_some(cli, tmp_path, family):
    make, architecture, tower = MEDIA[family]
    config = make()
    config.architectures = [architecture]
    config.save_pretrained(tmp_path / "m")
    result = cli("explain m --json --batch-size 1 --seq-len 272")
    assert result.status == 0, result.err
    report = json.loads(result.out)
    assert any(tower in site["name"] and site["converted"] for site in report["sites"])
    assert len(report["notes"]) == 2, report["notes"]  # the input's size, and the missing target


@pytest.fixture
def explained(cli, tmp_path):
    llama().config.save_pretrained(tmp_path / "llama")

    def run(flags):
        result = cli(f"explain llama --json --batch-size 2 --seq-len 16 {flags}")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def _converted(report):
    return {site["name"]: site for site in report["sites"] if site["converted"]}


def test_the_plan_of_prepare_is_that_of_a_real_run(explained, no_inductor):
    report = explained("--prepare --checkpointing --exclude model.layers.0.mlp.*")
    model = fp8inductor.prepare(llama(), {"exclude": ["model.layers.0.mlp.*"]})
    assert set(_converted(report)) == in_fp8(model, tokens())
    assert len(_converted(report)) == 11
    assert [x["name"] for x in report["unreached"]] == ["lm_head"]


@pytest.mark.parametrize(("flags", "gemms"), [("--inference", 1), ("--lora 4", 2)])
def test_the_kind_of_step_decides_which_gemms_run(explained, flags, gemms):
    sites = _converted(explained(f"--prepare {flags}"))
    (site,) = (site for name, site in sites.items() if "1.mlp.up_proj" in name)
    assert (len(sites), site["flops"]) == (14, gemms * 2 * 32 * 64 * 128)


ATTENDING = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(8192, 8192)

        def forward(self, x):
            q = self.a(x).unflatten(-1, (-1, 128)).transpose(1, 2)
            return nn.functional.scaled_dot_product_attention(q, q, q, **SETTINGS)

    def build():
        return Model().bfloat16(), {"x": torch.randn(1, 8192, 8192, dtype=torch.bfloat16)}
"""


def test_attention_dilutes_the_estimated_gain(cli):
    def estimate(settings, flags=""):
        source = ATTENDING.replace("SETTINGS", repr(settings))
        report = json.loads(cli(f"explain model.py:build --json --target h100 {flags}", source).out)
        found = report["estimate"]
        return found | {"attention": found["shares"]["attention"] * found["bf16_seconds"]}, report

    (full, report), (causal, _) = estimate({}), estimate({"is_causal": True})
    assert 1 < full["speedup"] < causal["speedup"] < report["sites"][0]["speedup"]
    assert full["attention"] == pytest.approx(2 * causal["attention"])
    assert estimate({"dropout_p": 0.1})[0]["attention"] == pytest.approx(full["attention"])
    forced, _ = estimate({}, "--policy always")
    assert forced["speedup"] == pytest.approx(full["speedup"])
    assert estimate({}, "--exclude a")[0]["speedup"] == 1
    assert "estimated speed of the whole step" in cli("explain model.py:build --target h100").out


def test_rows_fit_a_terminal():
    name, reason = "model.layers.0.self_attn.q_proj", "predicted 1.24x on h100"
    site = records.SiteReport(
        name, True, reason, "modeling.py:244", 9, 9, "rowwise", 1.2, (8, 8, 8)
    )
    parts = records.parts(records.Report((site,), notes=("word " * 40,)))
    assert "modeling.py:244" in tables.as_text(parts, 120)
    lines = tables.as_text(parts, 80).splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[1].startswith(name) and lines[1].endswith(reason)
    assert "also shows: source" in lines[2]


def test_headings_wrap_before_a_name_is_cut():
    row = ["fp8+cache_weights+head=backward", "1.0", "2.0"]
    text = tables.as_text([tables.Grid(["run", "other GEMMs", "waiting for the host"], [row])], 50)
    assert text.splitlines()[-1].split() == row


def test_a_long_name_breaks_at_a_dot():
    name = "base_model.model.model.language_model.layers.0.self_attn.q_proj.base_layer"
    site = records.SiteReport(name, False, "a reason of many words " * 3, "?", 9)
    lines = tables.as_text([records.site_grid(records.Report((site,)))], 80).splitlines()
    assert max(map(len, lines)) <= 80
    first, second = (line.split()[0] for line in lines[1:3])
    assert first + second == name and second.startswith(".")


def test_adapters_that_stay_in_high_precision_share_a_row():
    sites = [
        records.SiteReport(f"layers.{at}.q.{name}", bool(recipe), "why", "?", flops, 0, recipe)
        for at in range(2)
        # The first layer's input needs no gradient.
        for name, flops, recipe in [
            ("base_layer", 32 * (1 + at), "rowwise"),
            ("lora_A.default", 1, None),
            ("lora_B.default", 1, None),
        ]
    ]
    assert [row[:4] for row in records.site_grid(records.Report(tuple(sites))).rows] == [
        ["layers.[0-1].q.base_layer", "2", "rowwise", "96.0%"],
        ["*.lora_[AB].*", "4", "no", "4.0%"],
    ]


def test_the_heads_row_names_the_option_and_its_reason_stays():
    model = Lambda(lambda s, x: s.lm_head(x), lm_head=nn.Linear(64, 64))
    report = fp8inductor.explain(model, torch.randn(8, 64))
    assert report.sites[0].reason == "output head: by its name"
    assert "by its name, so it is left alone. See the option `head`" in str(report)


def test_torchs_warnings_stay_out_and_the_models_do_not(cli):
    source = """
        import logging, warnings

        def build():
            warnings.warn("mine")
            warnings.warn_explicit("torch's", UserWarning, "x.py", 1, module="torch.utils")
            assert not logging.getLogger("torch._dynamo.utils").isEnabledFor(logging.WARNING)
            return nn.Sequential(nn.Linear(64, 64)), (torch.randn(8, 64),)
    """
    with pytest.warns(UserWarning) as caught:
        assert cli("explain model.py:build", source).status == 0
    assert [str(x.message) for x in caught if x.category is UserWarning] == ["mine"]


@pytest.mark.parametrize("option", choices.CHOICES)
def test_the_listed_choices_are_those_that_the_backend_takes(option):
    with pytest.raises(ValueError, match=f"Choose from: {', '.join(choices.CHOICES[option])}$"):
        options.parse({option: "?"})


@pytest.mark.parametrize(("flags", "word"), [("--version", "(torch 2."), ("bench -h", "blockwise")])
def test_help_and_the_version_need_no_torch(flags, word):
    script = "import sys; sys.modules['torch'] = None; import fp8inductor.cli.main as m; m.main()"
    command = [sys.executable, "-c", script, *flags.split()]
    assert word in subprocess.check_output(command, env=os.environ | {"COLUMNS": "99"}, text=True)


class _LayerDrop(torch.nn.Linear):
    def forward(self, x):
        return x if torch.rand([]) < 0.1 else super().forward(x)


def test_a_layer_that_is_seldom_dropped_is_planned():
    model = torch.nn.Sequential(_LayerDrop(64, 64))
    assert len(fp8inductor.explain(model, torch.randn(8, 64)).sites) == 1
