"""Times TRL's SFTTrainer with its default settings, on chats of log-normal lengths.

python -m bench.jobs.sft --out sft.json
python -m bench.jobs.sft --jobs sft-lora --contenders eager fp8 --out sft.json
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fp8inductor
from fp8inductor.inspection import measure

from ..common import processes
from . import steps
from .families import build_model
from .specs import SFT_JOBS, Spec

_MEDIAN_SHARE, _SIGMA = 400 / 1024, 0.7
RIVALS = ("eager", "eager-flex")
"""The second has no padding, and FlexAttention: the best that a user can choose without a build."""


class Run(NamedTuple):
    job: str
    spec: Spec
    contender: str
    together: bool = False
    """The first pass runs beside those of the other runs, and so is not timed."""


def chats(spec: Spec) -> dict[str, list[list[int]]]:
    """A third of each chat is its prompt."""
    generator = torch.Generator().manual_seed(0)
    count, longest = sum(x for x, _ in spec.micro_batches), spec.micro_batches[0][1]
    lengths = torch.empty(count).log_normal_(
        math.log(_MEDIAN_SHARE * longest), _SIGMA, generator=generator
    )
    ids = [
        torch.randint(1, spec.config["vocab_size"], (size,), generator=generator).tolist()
        for size in lengths.clamp(3, longest).int().tolist()
    ]
    masks = [[int(at >= len(x) // 3) for at in range(len(x))] for x in ids]
    return {"input_ids": ids, "completion_mask": masks}


def build_trainer(run: Run, folder: str) -> Any:
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    model, has_flex = build_model(run.spec), run.contender == "eager-flex"
    if has_flex:
        model.set_attn_implementation("flex_attention")
    if run.contender not in RIVALS:
        fp8inductor.prepare(model, steps.options_in(run.contender))
    config = SFTConfig(
        folder,
        per_device_train_batch_size=run.spec.micro_batches[0][0],
        num_train_epochs=1,
        completion_only_loss=True,
        padding_free=has_flex,
        max_length=None,  # the chats are cut already
        use_cpu=measure.device() == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    words = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
    )
    data = Dataset.from_dict(chats(run.spec))
    return SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)


def _stopwatch(row: dict[str, float]) -> Any:
    """Time the steps alone. `train` first sets up, and collects garbage, for up to a second."""
    from transformers import TrainerCallback

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            measure.synchronize()
            self.start = time.perf_counter()

        def on_train_end(self, *_: Any, **__: Any) -> None:
            measure.synchronize()
            row["steps_s"] = time.perf_counter() - self.start

    return Stopwatch()


def time_passes(run: Run) -> Generator[None, None, dict[str, float]]:
    """Both passes have the same batches. One that is timed has the machine to itself."""
    with tempfile.TemporaryDirectory() as folder:
        if not run.together:
            yield
        trainer = build_trainer(run, folder)
        row = {"first_pass_s": measure.elapsed_ms(trainer.train) / 1000}
        if run.together:
            row.clear()
            torch.cuda.empty_cache()
            yield
        trainer.add_callback(_stopwatch(row))
        row["seconds"] = measure.elapsed_ms(trainer.train) / 1000
    peak = torch.cuda.max_memory_allocated() if measure.device() == "cuda" else 0
    return row | {"peak_gib": peak / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=SFT_JOBS, default=list(SFT_JOBS))
    parser.add_argument("--contenders", nargs="+", default=[*RIVALS, "fp8"])
    parser.add_argument("--tiny", action="store_true", help="shrink the jobs, to try them on a CPU")
    parser.add_argument("--together", action="store_true", help="run first passes side by side")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    try:
        names = [x if x in RIVALS else steps.check(x, rivals=()) for x in args.contenders]
    except ValueError as problem:
        parser.error(str(problem))
    results: dict[str, dict[str, Any]] = {job: {} for job in args.jobs}
    report = processes.machine() | {"tiny": args.tiny, "jobs": results}
    if report["card"] == "cpu" and not args.tiny:
        parser.error("this benchmark needs a CUDA GPU, except with --tiny")
    specs = {job: SFT_JOBS[job].tiny() if args.tiny else SFT_JOBS[job] for job in args.jobs}
    runs = [Run(*job, name, args.together) for job in specs.items() for name in names]
    errors: dict[str, str] = {}
    for run, row, error in processes.run(time_passes, runs):
        results[run.job][run.contender] = {"error": error} if error else row
        errors |= {f"{run.job} {run.contender}": error} if error else {}
        args.out.write_text(json.dumps(report))
        print(run.job, run.contender, error or row, flush=True)
    processes.exit_if_any(errors)


if __name__ == "__main__":
    main()
