"""Read settings from YAML, TOML or the environment, each with its source location.

YAML is parsed but never constructed, so its tags run nothing and its aliases cannot blow up.
"""

import codecs
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..core.options import BOOLEANS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 256 * 1024
_MAX_DEPTH = 32
_MAX_COLLECTIONS = 10_000
_NULLS = ("", "~", "null", "none")


class Setting(NamedTuple):
    place: str  # such as "config.yaml, line 3: margin", or "job.toml: model.converters"
    node: yaml.Node

    def error(self, problem: str) -> ValueError:
        return ValueError(f"fp8inductor: {self.place} {problem}")

    @property
    def is_empty(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and self.text in _NULLS

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.error("must be a single value")
        return self.node.value.strip().lower()

    @property
    def flag(self) -> bool:
        if self.text not in BOOLEANS:
            raise self.error(f"must be true or false, not {self.node.value[:80]!r}")
        return BOOLEANS[self.text]

    @property
    def flags(self) -> list[bool]:
        """Return the booleans in a list, in comma-separated text, or in a single value."""
        if isinstance(self.node, yaml.SequenceNode):
            return [self._replace(node=item).flag for item in self.node.value]
        return [from_text(self.place, part).flag for part in self.text.strip("()[]").split(",")]

    @property
    def names(self) -> list[str]:
        """Return the items of a list, or the values between commas, in their own letter case."""
        if isinstance(self.node, yaml.SequenceNode):
            return [name for item in self.node.value for name in self._replace(node=item).names]
        if self.is_mapping:
            raise self.error("must be a list of names")
        return [name.strip() for name in self.node.value.split(",") if name.strip()]

    def choice(self, choices: Sequence[str]) -> str:
        if self.text not in choices:
            raise self.error(f"must be one of {', '.join(choices)}, not {self.node.value[:80]!r}")
        return self.text

    def members(self) -> dict[str, "Setting"]:
        """Return a mapping's non-empty settings, by their keys in lower case."""
        if not self.is_mapping:
            lines = "`key: value` lines" if self.node.start_mark else "a table"
            raise self.error(f"must hold {lines}")
        found: dict[str, Setting] = {}
        for key, value in _pairs(self.node):
            if key.start_mark:
                place = f"{key.start_mark.name}, line {key.start_mark.line + 1}: {key.value}"
            else:  # tomllib gives no line numbers
                place = f"{self.place}{' ' if self.place.endswith(':') else '.'}{key.value}"
            found.setdefault(key.value.strip().lower(), Setting(place, value))
        return {key: setting for key, setting in found.items() if not setting.is_empty}


def _pairs(mapping: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Yield keys and values by precedence: later keys first, then those that ``<<`` merges in."""
    pending, seen = [mapping], set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            pending += reversed(node.value)
        elif isinstance(node, yaml.MappingNode):
            for key, value in reversed(node.value):
                if key.tag == "tag:yaml.org,2002:merge":
                    pending.append(value)
                elif isinstance(key, yaml.ScalarNode):
                    yield key, value


def from_text(place: str, text: str) -> Setting:
    return Setting(place, yaml.ScalarNode("tag:yaml.org,2002:str", text))


def read_environment(prefix: str) -> dict[str, Setting]:
    found = {
        variable.removeprefix(prefix).lower(): from_text(variable, text)
        for variable, text in os.environ.items()
        if variable.startswith(prefix)
    }
    return {key: setting for key, setting in found.items() if not setting.is_empty}


class _Loader(yaml.SafeLoader):
    """A loader with size limits: PyYAML recurses per level, and each token costs O(depth)."""

    _depth = _collections = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        self._collections += isinstance(event, yaml.CollectionStartEvent)
        if self._depth > _MAX_DEPTH:
            problem = f"it is nested more than {_MAX_DEPTH} levels deep"
        elif self._collections > _MAX_COLLECTIONS:
            problem = f"it has more than {_MAX_COLLECTIONS} lists and mappings"
        else:
            self._depth += 1
            node = super().compose_node(parent, index)
            self._depth -= 1
            return node
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _to_node(value: Any) -> yaml.Node:
    """Return a value from TOML as the kind of node that a `Setting` holds."""
    if isinstance(value, dict):
        return yaml.MappingNode("", [(_to_node(key), _to_node(x)) for key, x in value.items()])
    if isinstance(value, list):
        return yaml.SequenceNode("", [*map(_to_node, value)])
    return yaml.ScalarNode("", str(value))


def _parse_toml(name: str, text: str) -> dict[str, Setting]:
    try:
        return Setting(f"{name}:", _to_node(tomllib.loads(text))).members()
    except (ValueError, RecursionError) as problem:
        raise ValueError(f"fp8inductor: {name}: malformed TOML: {problem}") from None


def read_file(path: str | os.PathLike[str]) -> dict[str, Setting]:
    """Return the top-level settings of a file, which is TOML if its name says so and else YAML."""
    name = os.fspath(path)

    def error(line: int, problem: str) -> ValueError:
        return ValueError(f"fp8inductor: {name}, line {line + 1}: {problem}")

    with open(name, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        limit = f"{_MAX_BYTES // 1024} KiB"
        raise error(data.count(b"\n"), f"the file is too large: a config has at most {limit}")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment in a legacy encoding is no reason to refuse a file.
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if ".toml" in Path(name.lower()).suffixes:
        return _parse_toml(name, text)
    if text.lstrip().startswith("{"):  # accelerate also writes JSON, which allows tabs
        text = text.replace("\t", " ")
    try:
        loader = _Loader(text)
        loader.name = name
        root = loader.get_single_node()
    except yaml.reader.ReaderError as problem:
        line = text.count("\n", 0, problem.position)
        raise error(line, "this is not text, so it is not YAML") from None
    except yaml.MarkedYAMLError as problem:
        start = problem.context_mark
        context = f" ({problem.context}, from line {start.line + 1})" if start else ""
        line = problem.problem_mark.line if problem.problem_mark else 0
        raise error(line, f"malformed YAML: {problem.problem}{context}") from None
    except (OverflowError, ValueError):  # PyYAML 6.0 leaks these from `chr` and `int`
        raise error(loader.line, "malformed YAML: an escape or a number is out of range") from None
    if root is None:
        raise error(0, "the file is empty")
    return Setting(f"{name}, line {root.start_mark.line + 1}: the file", root).members()
