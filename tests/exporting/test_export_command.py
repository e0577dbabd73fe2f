"""The command `export`."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from fp8inductor.cli import arguments, commands
from fp8inductor.cli.errors import UsageError
from fp8inductor.exporting import files
from tests.exporting.test_export import DOWN, Layer, config, contents, exported, in_fp8, tensors
from tests.models import llama


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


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
