"""A contract for import-linter, whose own see torch as one module."""

import ast
import importlib.util
from pathlib import Path
from typing import Any

from importlinter import Contract, ContractCheck, fields, output

_ROOT = Path(__file__).parents[1]


class PrivateTorch(Contract):
    """Only the `allowed` packages import torch's private modules, or reach them as attributes."""

    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph: Any, verbose: bool, **_: Any) -> ContractCheck:
        allowed: Any = self.allowed
        uses = [
            f"{module}:{line} uses {name}"
            for module in sorted(graph.modules)
            if not f"{module}.".startswith(tuple(f"{package}." for package in allowed))
            for line, name in private_uses(_file_of(module).read_text())
        ]
        return ContractCheck(kept=not uses, metadata={"uses": uses})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for use in check.metadata["uses"]:
            output.print_error(use)


def _file_of(module: str) -> Path:
    path = _ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def private_uses(source: str) -> list[tuple[int, str]]:
    """Each with its line."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [(node.lineno, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [(node.lineno, f"{node.module}.{alias.name}") for alias in node.names]
        elif isinstance(node, ast.Attribute) and _is_module(ast.unparse(node)):
            names.append((node.lineno, ast.unparse(node)))
    return [(line, name) for line, name in names if name.startswith("torch.") and "._" in name]


def _is_module(name: str) -> bool:
    """``torch._dynamo`` is a module of torch's, and ``torch._scaled_mm`` is not."""
    package, *path = name.split(".")
    spec = importlib.util.find_spec(package) if package == "torch" and path else None
    if spec is None or spec.origin is None or not all(map(str.isidentifier, path)):
        return False
    found = Path(spec.origin).parent.joinpath(*path)
    return found.is_dir() or found.with_suffix(".py").exists()
