"""Parse the command line without importing torch, so that --help and usage errors are instant."""

import argparse
import contextlib
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from ..core.choices import CHOICES
from .errors import UsageError

_MODEL_HELP = (
    "file.py:function or module:function, returning (model, tuple or dict of example inputs); "
    "or a Hugging Face name or folder"
)
_BOOLEAN: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_GLOBS: dict[str, Any] = {
    "action": "extend",
    "type": lambda text: [glob.strip() for glob in text.split(",") if glob.strip()],
    "metavar": "GLOB[,GLOB]",
}


def _one_of(option: str, meaning: str, default: str = "") -> dict[str, Any]:
    """Return `add_argument`'s keywords, without `choices`: the backend suggests a valid value."""
    choices = CHOICES[option]
    metavar = f"{{{','.join(choices)}}}"
    return {"metavar": metavar, "help": f"{meaning} (default: {default or choices[0]})"}


BACKEND_OPTIONS: dict[str, dict[str, Any]] = {
    "recipe": _one_of("recipe", "the formats and their scales"),
    "policy": _one_of("policy", "whether to convert only what gets faster"),
    "include": _GLOBS | {"help": "convert these modules whatever the policy says"},
    "exclude": _GLOBS | {"help": "never convert these modules"},
    "head": _one_of("head", "which of the output head's GEMMs run in FP8"),
    "target": _one_of("target", "the GPU to plan for", "this machine"),
    "fast_accum": _BOOLEAN | {"help": "in all forward GEMMs, or in none (default: in short sums)"},
    "cache_weights": _BOOLEAN | {"help": "under prepare, keep FP8 weights until they change"},
    "fp8_activations": _BOOLEAN | {"help": "save the inputs of activations in FP8 for backward"},
    "fp8_frozen_weights": _BOOLEAN | {"help": "under prepare, keep frozen weights in FP8 alone"},
    "fast_attention": _BOOLEAN | {"help": "under prepare, skip what a mask hides (default: on)"},
    "skip_padding": _one_of("skip_padding", "under prepare, when padding is not computed"),
    "cuda_graphs": _one_of("cuda_graphs", "under prepare, when blocks replay from CUDA graphs"),
    "fp8_all_gather": _BOOLEAN | {"help": "send FP8 between ranks, under FSDP2, TP and EP"},
    "strict": _BOOLEAN | {"help": "fail where the backend would warn that FP8 did not run"},
    "monitor_every": {"type": int, "metavar": "N", "help": "sample every Nth step's numerics"},
    "mode": {"help": "one of Inductor's modes"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _at_least(lowest: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return convert


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 <= share <= 1:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.9 or 90%")


def _add_command(
    commands: Any, name: str, summary: str, options: Iterable[str]
) -> argparse.ArgumentParser:
    sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    if name != "run":
        sub.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    group = sub.add_argument_group("the backend's options")
    for option in options:
        group.add_argument(f"--{option.replace('_', '-')}", default=None, **BACKEND_OPTIONS[option])
    group.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="read them from a config of accelerate, axolotl, torchtitan or torchtune",
    )
    sub.set_defaults(tp=None, rank=None, text=None, json=False, batch_size=None, seq_len=None)
    sub.set_defaults(padding=None, documents=None)
    sub.set_defaults(layers=None, lora=None, prepare=False, inference=False, checkpointing=False)
    return sub


def _comparison(text: str) -> tuple[str, dict[str, str]]:
    """Parse ``recipe=tensorwise+head=all`` into a name and options. A boolean needs no value."""
    options = {}
    for setting in text.split("+"):
        key, equals, value = setting.partition("=")
        if not key or (equals and not value):
            raise argparse.ArgumentTypeError(f"{text!r} is not like recipe=tensorwise+head=all")
        options[key.replace("-", "_")] = value or "true"
    return f"fp8+{text}", options


def _version() -> str:
    def describe(package: str) -> str:
        try:
            return f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            return f"{package} not installed"

    return f"{describe('fp8inductor')} ({describe('torch')})"


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="fp8inductor",
        description="Trains a script in FP8, and shows what FP8 does with a model.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=_version())
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, tokens: str) -> tuple[argparse.ArgumentParser, Any]:
        sub = _add_command(commands, name, summary, BACKEND_OPTIONS)
        group = sub.add_argument_group("inputs of a Hugging Face model", f"default: {tokens}")
        group.add_argument("--batch-size", type=_at_least(1), metavar="N")
        group.add_argument("--seq-len", type=_at_least(1), metavar="N")
        return sub, group

    run = _add_command(commands, "run", "train an unedited script in FP8", BACKEND_OPTIONS)
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    fake_tokens = "8192 tokens, in sequences of up to 2048"
    explain, _ = command("explain", "list what would run in FP8, and why", fake_tokens)
    dump, _ = command("dump", "write the graphs, the kernels and an HTML page", fake_tokens)
    numerics, inputs = command(
        "numerics", "measure FP8's error on real inputs", "one sequence of up to 256"
    )
    inputs.add_argument("--text", type=Path, metavar="FILE", help="default: a built-in sample")
    numerics.add_argument("--all", action="store_true", help="list every site, not the ten worst")
    bench, inputs = command(
        "bench", "time a step in compiled bf16 and in FP8", f"{fake_tokens}; 256 on a CPU"
    )
    inputs.add_argument("--layers", type=_at_least(1), metavar="N", help="keep only the first N")
    bench.add_argument(
        "--compare",
        type=_comparison,
        action="append",
        default=[],
        metavar="OPTION=VALUE[+...]",
        help="time FP8 with these options too; may be repeated",
    )
    explain.add_argument(
        "--prepare", action="store_true", help="plan what fp8inductor.prepare(model) would do"
    )
    for sub in (explain, bench):
        either = (
            sub.add_argument_group("the batch's mask").add_mutually_exclusive_group().add_argument
        )
        either("--padding", type=_fraction, metavar="SHARE", help="pad this share of the tokens")
        either("--documents", type=_at_least(1), metavar="N", help="pack N into each sequence")
        group = sub.add_argument_group("the kind of step", "default: training all parameters")
        group.add_argument("--lora", type=_at_least(1), metavar="RANK", help="adapt every linear")
        either = group.add_mutually_exclusive_group().add_argument
        either("--inference", action="store_true", help="forward only, in eval mode")
        either("--checkpointing", action="store_true", help="recompute each block in backward")
    for sub in (explain, dump):
        sub.add_argument("--tp", type=_at_least(1), metavar="N", help="shard over N ranks")
        sub.add_argument("--rank", type=_at_least(0), metavar="R", help="the rank to show")
    for sub in (explain, numerics, bench):
        sub.add_argument("--json", action="store_true", help="write only JSON to stdout")
    explain.add_argument(
        "--min-coverage",
        type=_fraction,
        metavar="SHARE",
        help="exit with 1 if less of the matmul FLOPs run in FP8: 0.9 or 90%%",
    )
    export = _add_command(
        commands,
        "export",
        "write an FP8 checkpoint for serving",
        ("recipe", "policy", "include", "exclude", "head", "strict"),
    )
    for sub in (dump, export):
        sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write")
    summary = "test this machine, or under torchrun this cluster"
    check = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    check.add_argument(
        "--timeout",
        type=_at_least(1),
        default=300,
        metavar="SECONDS",
        help="the limit for each of its checks (default: 300)",
    )
    check.set_defaults(tp=None, rank=None, config=None, inference=False)
    return top


def parse(argv: list[str] | None) -> argparse.Namespace:
    args = parser().parse_args(argv)
    if args.rank is not None and args.tp is None:
        raise UsageError("--rank needs --tp")
    if args.rank is not None and args.rank >= args.tp:
        raise UsageError(
            f"--rank {args.rank} is not among the ranks of --tp {args.tp}, 0 to {args.tp - 1}"
        )
    given = {name: getattr(args, name, None) for name in BACKEND_OPTIONS}
    args.options = {name: value for name, value in given.items() if value is not None}
    return args
