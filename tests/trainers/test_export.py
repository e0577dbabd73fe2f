import copy
import errno
import json
import os
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import fp8inductor
from fp8inductor.cli import arguments, commands
from fp8inductor.cli.errors import UsageError
from fp8inductor.core.diagnostics import Fp8DidNotRunError
from fp8inductor.integrations.export import files
from fp8inductor.kernels import reference
from tests.distributed import ranks
from tests.trainers.models import SIZES, linears, llama, tokens

E4M3 = torch.float8_e4m3fn
WIDE = {"hidden_size": 128, "intermediate_size": 256}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 4}
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def build(family, auto=AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | {"pad_token_id": 0} | settings)
    return auto.from_config(config).eval()


def with_uneven_rows(model):
    """Random rows are so alike that they would pass with each other's scales."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data *= 2 ** (-4 * torch.rand(*parameter.shape[:-1], 1))
            parameter.data[..., :128, :128] /= 4
    return model


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def in_fp8(folder):
    return {key.removesuffix(".weight") for key, x in tensors(folder).items() if x.dtype == E4M3}


def config(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {k: (x.dtype, x.shape, x.view(torch.uint8).tolist()) for k, x in tensors(folder).items()}


def exported(model, folder, options=None):
    fp8inductor.export(model, folder, options)
    return contents(folder)


def error(got, expected):
    return (
        (got.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-9)
    ).item()


@torch.no_grad()
def assert_loads(model, folder, auto=AutoModelForCausalLM):
    loaded, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    x = tokens()
    assert 0 < error(loaded(x).logits, model.eval()(x).logits) < 0.1
    weights = loaded.state_dict()  # the first call has dequantised them
    assert max(error(weights[key], x) for key, x in model.state_dict().items()) < 0.04


def assert_refused(model, folder, message, options=None):
    with pytest.raises(ValueError, match=message):
        fp8inductor.export(model, folder, options)
    assert not list(folder.parent.iterdir())


class Layer(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.proj = nn.Linear(*sizes)

    def forward(self, x):
        return self.proj(x)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("recipe", "sizes", "autocast"),
    [("rowwise", (72, 40), True), ("tensorwise", (72, 40), False), ("blockwise", (256, 40), False)],
)
def test_the_bytes_are_those_that_the_forward_casts(recipe, sizes, autocast, out, monkeypatch):
    model, made, run = with_uneven_rows(Layer(*sizes)), [], reference.run
    fp8inductor.prepare(model, {"recipe": recipe})
    with torch.autocast("cpu", enabled=autocast), monkeypatch.context() as patch:
        patch.setattr(reference, "run", lambda *args: made.append(run(*args)) or made[-1])
        model(torch.randn(3, sizes[0]))
    fp8inductor.export(model, out, {"recipe": recipe})
    saved, made = tensors(out), [x for results in made for x in results]
    assert saved["proj.weight"].dtype == E4M3 and saved["proj.weight"].shape == sizes[::-1]
    data = [x[:40, : sizes[0]].view(torch.uint8) for x in made if x.dtype == E4M3]
    assert any(torch.equal(x, saved["proj.weight"].view(torch.uint8)) for x in data)
    scale = saved["proj.weight_scale_inv" if recipe == "blockwise" else "proj.weight_scale"]
    assert scale.shape == ((1, 2) if recipe == "blockwise" else (40, 1))
    scales = [x[:40] if x.dim() else x.expand_as(scale) for x in made if x.dtype == torch.float32]
    assert any(torch.equal(x, scale) for x in scales)
    assert torch.equal(saved["proj.bias"], model.proj.bias)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "rowwise_with_gw_hp", "blockwise"])
def test_transformers_loads_each_recipe(recipe, out):
    model = with_uneven_rows(llama(**WIDE, tie_word_embeddings=True)).bfloat16()
    before = copy.deepcopy(model)
    fp8inductor.export(model, out, {"recipe": recipe, "exclude": ["*.0.mlp.down_proj"]})
    kept = ["lm_head", "model.layers.0.mlp.down_proj"]
    assert in_fp8(out) == linears(model) - set(kept)
    lists = ["modules_to_not_convert", "ignored_layers"] if recipe == "blockwise" else ["ignore"]
    assert all(config(out)["quantization_config"][name] == kept for name in lists)
    assert "lm_head.weight" not in tensors(out) and (out / "generation_config.json").exists()
    assert_loads(model, out)
    assert model.config.to_dict() == before.config.to_dict()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"head": "all"}, {"include": ["lm_head"]}])
def test_a_tied_head_in_fp8_gets_its_own_weight(options, out):
    model = llama(tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="SGLang reads no output head"):
        fp8inductor.export(model, out, options)
    assert in_fp8(out) == linears(model) and not config(out)["tie_word_embeddings"]
    assert torch.equal(tensors(out)["model.embed_tokens.weight"], model.lm_head.weight)
    assert_loads(model, out)


def test_a_head_that_is_no_longer_tied_is_written(out):
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    fp8inductor.export(model, out, {"head": "backward"})
    assert "lm_head" not in in_fp8(out) and not config(out)["tie_word_embeddings"]
    assert_loads(model, out)


def test_experts_are_split_and_routers_stay(out):
    model = with_uneven_rows(build("mixtral", **EXPERTS))
    options = {"recipe": "tensorwise", "policy": "always", "exclude": ["*.0.mlp.experts"]}
    fp8inductor.export(model, out, options)
    moe = "model.layers.{}.block_sparse_moe".format
    experts = {f"{moe(1)}.experts.{e}.w{w}" for e in range(3) for w in (1, 2, 3)}
    assert in_fp8(out) == linears(model, "self_attn") | experts
    assert len(tensors(out)[f"{moe(1)}.experts.2.w3.weight_scale"].unique()) > 1  # by row
    ignored = set(config(out)["quantization_config"]["ignore"])
    assert {f"{moe(1)}.gate", "model.layers.1.mlp.gate", f"{moe(0)}.experts.0.up_proj"} <= ignored
    assert not any(name.startswith(f"{moe(1)}.experts") for name in ignored)
    assert_loads(model, out)


def test_an_included_router_stays_with_a_warning(out):
    model, options = build("mixtral", **EXPERTS), {"include": ["*.gate"]}
    with pytest.raises(Fp8DidNotRunError, match="no router"):
        fp8inductor.export(model, out, options | {"strict": True})
    with pytest.warns(UserWarning, match=r"layers.\*.mlp.gate is exported in high precision"):
        fp8inductor.export(model, out, options)
    assert not any(name.endswith("gate") for name in in_fp8(out))


def test_weights_that_the_checkpoint_joins(out):
    auto = transformers.AutoModelForMaskedLM
    model = with_uneven_rows(build("nomic_bert", auto, **WIDE))
    assert_refused(model, out, "k_proj in high precision.*one tensor", {"exclude": ["*.k_proj"]})
    assert_refused(model, out, "q_proj.*scales of their blocks", {"recipe": "blockwise"})
    fp8inductor.export(model, out, {"recipe": "tensorwise"})
    scales = [x for key, x in tensors(out).items() if key.endswith("Wqkv.weight_scale")]
    assert [len(x.unique()) for x in scales] == [3, 3]
    assert_loads(model, out, auto)


def test_wrappers_change_nothing(tmp_path):
    model, options = llama(), {"exclude": ["*.0.self_attn.o_proj"]}
    expected = exported(model, tmp_path / "plain", options)
    assert exported(torch.compile(model), tmp_path / "compiled", options) == expected
    assert exported(fp8inductor.prepare(model, options), tmp_path / "prepared") == expected
    model.model.layers[0] = torch.compile(model.model.layers[0])
    assert exported(model, tmp_path / "block", options) == expected


def test_lora_must_be_merged(out):
    settings = peft.LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), settings)
    assert_refused(model, out, r"layers.\*.self_attn.q_proj: the adapters are not merged")
    model.merge_adapter()
    merged = exported(model, out)
    assert config(out)["architectures"] == ["LlamaForCausalLM"]
    plain = model.unload()
    assert exported(plain, out.with_name("unloaded")) == merged
    assert_loads(plain, out)


def changed(change):
    model = llama()
    change(model, model.model.layers[1].mlp.down_proj)
    return model


BLOCKS = {"recipe": "blockwise"}
REFUSED = {
    r"h.\*.attn.c_attn.*Conv1D": (lambda: build("gpt2"), {}),
    "mlp.experts: experts train with a scale for each row": (
        lambda: build("mixtral", **EXPERTS),
        BLOCKS,
    ),
    "experts: .*stored transposed": (lambda: build("gpt_oss", **EXPERTS), {}),
    "experts: .*holds a stack": (lambda: build("granitemoe", **EXPERTS), {}),
    "down_proj: blocks of 128 by 128 do not divide": (lambda: llama(intermediate_size=192), BLOCKS),
    "lm_head: servers read no output head": (llama, BLOCKS | {"head": "all"}),
    "v_proj in FP8 and .*k_proj in high precision": (llama, {"exclude": ["*.k_proj"]}),
    "gate_proj in FP8 and model.layers.0.mlp.up_proj": (llama, {"exclude": ["*.0.mlp.up_proj"]}),
    "no weight would be in FP8": (llama, {"exclude": ["*"]}),
    "unknown option 'recipy'": (llama, {"recipy": "rowwise"}),
    "already quantised": (lambda: llama(quantization_config={"quant_method": "fp8"}), {}),
    "down_proj.weight: it is already quantised": (lambda: changed(lambda _, x: x.to(E4M3)), {}),
    "down_proj.weight: .*meta": (lambda: changed(lambda _, x: x.to("meta")), {}),
    "down_proj: the weight is computed": (
        lambda: changed(lambda _, x: nn.utils.parametrizations.weight_norm(x)),
        {},
    ),
    f"{DOWN}: it holds an infinity": (
        lambda: changed(lambda _, x: x.weight.data[3, 5].fill_(torch.inf)),
        {},
    ),
    "model.norm.weight: .*NaN": (
        lambda: changed(lambda x, _: x.model.norm.weight.data[0].fill_(torch.nan)),
        {},
    ),
    "lm_head: PEFT trains a copy": (
        lambda: peft.get_peft_model(
            llama(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        ),
        {},
    ),
    "learned prompts": (
        lambda: peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
        {},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, out):
    make, options = REFUSED[message]
    model = make()
    if "copy" in message:
        model.merge_adapter()
    assert_refused(model, out, message, options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (llama, {"exclude": ["down_proj"]}, "'down_proj' matches no layer"),
        (llama, BLOCKS, "vLLM and SGLang may refuse.*q_proj"),
        (lambda: nn.ModuleDict({"policy": llama()}), {}, "that of its module 'policy'"),
        (lambda: nn.TransformerEncoderLayer(32, 2, 32), {}, "out_proj is exported in high"),
    ],
)
def test_warnings(make, options, message, out):
    with pytest.warns(UserWarning, match=message):
        fp8inductor.export(make(), out, options)


def test_shards_are_written_as_they_fill(out, monkeypatch):
    model, sizes = llama(), []

    def save(shard, *args, **kwargs):
        sizes.append(sum(x.nbytes for x in shard.values()))
        save_file(shard, *args, **kwargs)

    monkeypatch.setattr(files, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(files, "save_file", save)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp8inductor")
        fp8inductor.export(model, out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(sizes) > 3 and max(sizes) <= 30_000 and sum(sizes) == index["metadata"]["total_size"]
    assert index["weight_map"] == {k: f.name for f in out.glob("*tensors") for k in load_file(f)}
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert_loads(model, out)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError, FileExistsError])
def test_a_failure_leaves_nothing_and_overwrites_nothing(exists, failure, out, monkeypatch):
    def save(shard, *args, **kwargs):
        save_file(shard, *args, **kwargs)
        if DOWN in shard and failure is FileExistsError:
            out.mkdir(exist_ok=True)
            (out / "config.json").write_text("mine")
        elif DOWN in shard:
            raise failure

    monkeypatch.setattr(files, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(files, "save_file", save)
    if exists:
        out.mkdir()
    with pytest.raises(failure):
        fp8inductor.export(llama(), out)
    if failure is FileExistsError:
        assert (out / "config.json").read_text() == "mine"
        assert sorted(out.parent.rglob("*")) == [out, out / "config.json"]
    else:
        assert list(out.parent.rglob("*")) == [out] * exists


def test_the_folder_must_be_new_or_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = exported(Layer(32, 32), Path("."))
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]
    for folder, message in ((".", "already holds"), ("config.json", "is not a folder")):
        with pytest.raises(FileExistsError, match=message):
            fp8inductor.export(Layer(32, 32), folder)
    assert contents(tmp_path) == first


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(33, 64), nn.Linear(64, 33), nn.Linear(33, 1)


def on_two_ranks(device, root):
    mesh = init_device_mesh(device, (2,))
    fsdp = fully_shard(Mlp(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fp8inductor.export(fsdp, root / "fsdp")
    assert (root / "fsdp" / "config.json").exists()
    tp = parallelize_module(Mlp(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fp8inductor.export(tp, root / "tp")
    fp8inductor.export(nn.parallel.DistributedDataParallel(Mlp()), root / "ddp")

    def failure(model, folder):
        with pytest.raises((ValueError, RuntimeError, OSError)) as caught:
            fp8inductor.export(model, root / folder)
        return str(caught.value)

    failures = [failure(tp, "tp")]
    if dist.get_rank():
        tp.up.weight.data.to_local()[0, 0] = torch.nan
    failures.append(failure(tp, "nan"))
    if dist.get_rank():
        del tp.head
    return [*failures, failure(tp, "pipeline")]


def test_sharded_models_on_two_ranks(tmp_path):
    results = ranks.run(on_two_ranks, 2, tmp_path, seconds=200)
    assert sorted(os.listdir(tmp_path)) == ["ddp", "fsdp", "tp"]
    plain = exported(Mlp(), tmp_path / "plain")
    model = Mlp()
    for layer in (model.up, model.down):
        layer.weight.data = layer.weight.data.bfloat16()
    rounded = exported(model, tmp_path / "rounded")
    assert contents(tmp_path / "tp") == contents(tmp_path / "ddp") == plain
    assert contents(tmp_path / "fsdp") == rounded != plain
    for taken, nan, pipeline in results:
        assert "already holds" in taken and "up.weight: it holds" in nan
        assert "head.weight: only some ranks" in pipeline


def sharded_llama(device, root):
    """FSDP2 over TP, after a forward pass that leaves the outermost module gathered."""
    mesh = init_device_mesh(device, (2, 1), mesh_dim_names=("dp", "tp"))
    model = llama(tie_word_embeddings=True)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    fp8inductor.export(model, root / "plain")
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    model(tokens())
    fp8inductor.export(model, root / "sharded")
    model(tokens()).logits.sum().backward()


@pytest.mark.slow
def test_a_sharded_llama_keeps_its_class_and_its_tie(tmp_path):
    ranks.run(sharded_llama, 2, tmp_path, seconds=200)
    assert contents(tmp_path / "sharded") == contents(tmp_path / "plain")
    assert config(tmp_path / "sharded") == config(tmp_path / "plain")


def run(model, folder, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    return commands.run(arguments.parse(["export", str(model), f"--out={folder}", *flags])).output


def test_the_command_keeps_the_stored_type_and_the_tokenizer(tmp_path, out):
    model, source = llama(use_cache=True).half(), tmp_path / "source"
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(source)
    (source / "config.json").write_text(json.dumps(config(source) | {"dtype": "float32"}))
    for name in ("tokenizer.json", "chat_template.jinja", "optimizer.pt"):
        (source / name).write_text(name)
    assert run(source, out, recipe="tensorwise") == f"wrote {out}: 14 matrices in FP8, 0.1 MB"
    assert contents(out) == exported(model, tmp_path / "api", {"recipe": "tensorwise"})
    assert config(out)["dtype"] == "float16" and config(out)["use_cache"]
    assert json.loads((out / "generation_config.json").read_text())["max_new_tokens"] == 7
    copied = set(os.listdir(out)) - set(os.listdir(tmp_path / "api"))
    assert copied == {"tokenizer.json", "chat_template.jinja"}
    assert all((out / name).read_text() == name for name in copied)


def example():
    return Layer(32, 32), (torch.randn(2, 32),)


def test_the_command_takes_a_function(out):
    assert "1 matrices in FP8" in (line := run(f"{__name__}:example", out))
    assert "no tokenizer" in line and in_fp8(out) == {"proj"}


def test_the_commands_mistakes(tmp_path, out, monkeypatch):
    source, new = tmp_path / "source", tmp_path / "new"
    llama().save_pretrained(source)
    run(source, out)

    def fails(message, model, folder=new, **options):
        with pytest.raises(UsageError, match=message):
            run(model, folder, **options)
        assert not new.exists()

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fails("already holds", source, source)
    fails("cannot write to .*config.json", source, out / "config.json" / "below")
    fails("no such file or folder", tmp_path / "missing")
    fails("cannot load", tmp_path)
    fails("already quantised", out)
    fails("Did you mean 'rowwise'", source, recipe="rowise")
    fails("k_proj in high precision", source, exclude="*.k_proj")
    monkeypatch.setattr(files, "save_file", full)
    fails("cannot write to .*No space left", source)
    save_file({k: v for k, v in tensors(source).items() if k != DOWN}, source / "model.safetensors")
    fails(f"lack {DOWN}", source)
    (tmp_path / "adapter_config.json").write_text("{}")
    fails("only an adapter", tmp_path)


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_keeps_its_logits(out):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "210 matrices in FP8" in run(name, out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == transformers.AutoTokenizer.from_pretrained(name).chat_template
    text = (Path(commands.__file__).parent / "sample.txt").read_text()
    x = tokenizer(text, return_tensors="pt").input_ids[:, :256]
    plain, served = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(x, labels=x)
        for source in (name, out)
    )
    assert x.shape == (1, 256)
    p, q = (result.logits[0].log_softmax(-1) for result in (plain, served))
    divergence = (p.exp() * (p - q)).sum(-1).mean()
    agreement = (p.argmax(-1) == q.argmax(-1)).float().mean()
    print(f"loss {plain.loss:.3f} -> {served.loss:.3f}, KL {divergence:.4f}, top-1 {agreement:.1%}")
    assert 0 < divergence < 0.05 and agreement > 0.8 and abs(served.loss - plain.loss) < 0.06
