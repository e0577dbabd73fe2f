"""`fp8inductor run`, as a process."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fp8inductor.cli.main import main

RUN = [sys.executable, "-m", "fp8inductor", "run"]
EXAMPLES = Path(__file__).parents[2] / "examples" / "run"

TRAINS = """
import torch
from torch import nn

def train(*_):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2)))
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    model(torch.randn(16, 64)).sum().backward()
"""


def run(folder, source, *arguments, flags=(), launcher=RUN):
    (folder / "job.py").write_text(source)
    command = [*launcher, *flags, *(arguments or ["job.py"])]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_the_script_gets_its_arguments_and_gives_its_status(target, tmp_path):
    (tmp_path / "beside.py").write_text("")
    source = "import beside, json, sys\nprint(json.dumps([__name__, 'torch' in sys.modules, *sys.argv[1:]]))\nsys.exit(7)"
    arguments = ["--help", "--recipe", "mine", "--", "-m", "a b"]
    done = run(tmp_path, source, *target, *arguments)
    assert (done.returncode, json.loads(done.stdout)) == (7, ["__main__", False, *arguments])
    assert "nothing ran in FP8" in done.stderr


def test_forks_threads_and_exit_handlers_are_as_under_python(tmp_path):
    source = """
import atexit, os, pickle, sys, threading, time
class Own: pass
if os.fork() == 0: sys.exit(0)
os.wait()
def save(): time.sleep(0.2); print(len(pickle.dumps(Own())) > 0, os.path.isabs(__file__), file=sys.stderr)
atexit.register(save)
threading.Thread(target=save).start()
"""
    done = run(tmp_path, source)
    *own, summary = done.stderr.splitlines()
    assert (done.returncode, own) == (0, ["True True"] * 2) and "nothing ran" in summary


def test_a_signal_reaches_the_scripts_handler(tmp_path):
    source = "import signal, sys, time\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(9))\nprint(flush=True)\ntime.sleep(60)"
    (tmp_path / "job.py").write_text(source)
    with subprocess.Popen([*RUN, tmp_path / "job.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 9


@pytest.mark.slow
def test_strict_fails_if_nothing_ran_and_torch_is_not_imported_early(tmp_path):
    done = run(tmp_path, "import sys\nprint('torch' in sys.modules)", flags=["--strict"])
    assert (done.returncode, done.stdout) == (1, "False\n") and "nothing ran" in done.stderr


def test_a_childs_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("mine = 5")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    child = (
        "import sitecustomize, sys; print(sitecustomize.mine, 'fp8inductor.launch' in sys.modules)"
    )
    done = run(
        tmp_path, f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert done.stdout == "5 True\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "run needs a script"),
        (["missing.py"], "cannot find the script missing.py"),
        (["-m", "missing.job"], "cannot find the module missing.job"),
        (["--recipe", "rowise", __file__], "Did you mean 'rowwise'"),
    ],
)
def test_a_mistake_is_named_before_the_script_starts(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["run", *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_spawned_processes_run_in_fp8(tmp_path):
    source = TRAINS + "if __name__ == '__main__':\n    torch.multiprocessing.spawn(train, nprocs=2)"
    done = run(tmp_path, source, flags=["--strict", "--recipe", "tensorwise"])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("prepared Sequential (2 blocks, tensorwise)") == 2
    assert done.stderr.endswith("fp8inductor: FP8 ran in 2 processes\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --standalone --nproc-per-node 2",
        "accelerate.commands.launch --cpu --num_processes 1",
    ],
)
def test_under_a_launcher(launcher, tmp_path):
    source = TRAINS + (
        "import os\nif 'RANK' in os.environ:\n    torch.distributed.init_process_group('gloo')\n"
        "train()\nif 'RANK' in os.environ:\n    torch.distributed.destroy_process_group()"
    )
    command = [sys.executable, "-m", *launcher.split(), *RUN[1:]]
    done = run(tmp_path, source, flags=["--strict"], launcher=command)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("fp8inductor: prepared Sequential") == 1
    assert done.stderr.count("ran 100.0% of its last step's matmul FLOPs in FP8") == 1


def example(name, *arguments):
    command = [*RUN, "--strict", "--policy", "always", EXAMPLES / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stderr
    shares = [float(x) for x in re.findall(r"ran ([\d.]+)% of its last step", done.stderr)]
    assert shares and min(shares) > 70, done.stderr

    def logged(key):
        return [float(x) for x in re.findall(rf"\b{key}\W+(-?[\d.]+(?:e-\d+)?)", done.stdout)]

    return done.stderr, logged


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--torch_compile"]])
def test_sft_of_a_model_given_by_name(arguments):
    pytest.importorskip("trl")
    said, logged = example("sft", *arguments)
    assert said.count("fp8inductor: prepared") == 1 and logged("loss")[-1] < logged("loss")[0]
    assert ("in place of the script's" in said) == bool(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--precompute_ref_log_probs"]])
def test_dpo_starts_at_log_2(arguments):
    pytest.importorskip("trl")
    _, logged = example("dpo", *arguments)
    assert logged("loss")[0] == pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.slow
def test_grpo_starts_at_a_kl_of_zero():
    pytest.importorskip("trl")
    said, logged = example("grpo")
    assert said.count("fp8inductor: prepared") == 2 and logged("kl")[0] == pytest.approx(
        0, abs=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_a_diffusers_script(kind, tmp_path):
    pytest.importorskip("diffusers")
    source = """
import sys, accelerate, diffusers, peft, torch

torch.manual_seed(0)
vae = diffusers.AutoencoderKL(latent_channels=16).requires_grad_(False)
model = diffusers.SD3Transformer2DModel(
    8, num_layers=3, attention_head_dim=16, num_attention_heads=4, joint_attention_dim=64,
    caption_projection_dim=64, pooled_projection_dim=32,
)
if sys.argv[1] == "lora":
    model.requires_grad_(False).add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"]))
model.enable_gradient_checkpointing()
weights = [x for x in model.parameters() if x.requires_grad]
ema, accelerator = diffusers.EMAModel(weights), accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(weights, 3e-3))
latents = vae.encode(torch.randn(4, 3, 8, 8)).latent_dist.sample()
conditions = torch.randn(4, 12, 64), torch.randn(4, 32), torch.arange(4)
for _ in range(4):
    loss = (model(latents, *conditions).sample - latents).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    ema.step(weights)
    print(loss.item())
"""
    done = run(tmp_path, source, "job.py", kind, flags=["--strict", "--policy", "always"])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("prepared") == done.stderr.count("prepared SD3Transformer2D") == 1
    assert float(re.search(r"ran ([\d.]+)% of its last step", done.stderr)[1]) > 70
    eager = run(tmp_path, source, "job.py", kind, launcher=[sys.executable])
    actual, expected = ([*map(float, x.stdout.split())] for x in (done, eager))
    assert actual != expected and actual == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_lightnings_own_ranks_run_in_fp8(tmp_path):
    source = """
import lightning, torch
from torch import nn

def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(2)))

class Job(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.model = stack()[:1].requires_grad_(False), stack()

    def training_step(self, x):
        loss = self.model(self.encoder(x)).sum()
        import fp8inductor
        print("coverage", fp8inductor.stats(self.model)["fp8/coverage"], flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 0.1)

data = torch.utils.data.DataLoader(torch.randn(32, 64), 16)
lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, barebones=True).fit(Job(), data)
"""
    done = run(tmp_path, source, flags=["--strict"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("coverage 1.0") == 2 and done.stderr.count("prepared") == 1
