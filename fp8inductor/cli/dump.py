"""Render the files that `dump` writes."""

import difflib
from collections.abc import Sequence
from importlib import resources

import jinja2

from ..inspection.stages import Compilation, Step
from ..passes.ir.listing import full_listing
from ..reporting.records import Report, site_grid, summary
from . import drawing

PAGE = "index.html"


def files(title: str, report: Report, compilations: Sequence[Compilation]) -> dict[str, str]:
    """Return each file's contents by its path. No path contains a name from the model."""
    written = {PAGE: _page(title, report, compilations), "report.json": report.to_json()}
    for number, compilation in enumerate(compilations):
        own = {"dynamo.py": compilation.dynamo}
        for position, step in enumerate(compilation.steps):
            stem = f"passes/{position:02}_{step.graph}_{step.name}"
            own[f"{stem}.before.txt"], own[f"{stem}.after.txt"] = step.before, step.after
            if lines := _diff(step):
                own[f"{stem}.diff"] = "\n".join(lines)
        own |= {f"{kind}.txt": full_listing(graph) for kind, graph in compilation.results.items()}
        own |= {f"kernels/{kernel.name}.py": kernel.source for kernel in compilation.kernels}
        written |= {f"graph{number}/{name}": text for name, text in own.items()}
    return {name: text.rstrip("\n") + "\n" for name, text in written.items()}


def _diff(step: Step) -> list[str]:
    sides = (step.before.splitlines(), step.after.splitlines())
    return list(difflib.unified_diff(*sides, "before", "after", n=2, lineterm=""))


def _page(title: str, report: Report, compilations: Sequence[Compilation]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        grid=site_grid(report),
        summary=list(summary(report)),
        compilations=compilations,
        diff=_diff,
        draw=drawing.draw,
        listing=full_listing,
    )
