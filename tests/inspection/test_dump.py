"""`fp8inductor dump`."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from fp8inductor.cli.errors import UsageError
from fp8inductor.cli.folder import Folder
from fp8inductor.compat import inductor
from fp8inductor.passes import pipeline

MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"<script>a&b</script>": nn.Linear(64, 64)})
            self.lm_head = nn.Linear(64, 64)

        def forward(self, x):
            (part,) = self.parts.values()
            return self.lm_head(part(x.sin()).relu())

    def build():
        return Model(), (torch.randn(32, 64, requires_grad=True),)
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_dump_writes_every_stage_the_kernels_and_a_page(cli):
    assert cli("dump model.py:build --out out/nested", MODEL).status == 0
    out = Path("out/nested")
    graph = out / "graph0"
    for hook, passes in pipeline.STAGES.items():
        for graph_pass in passes:
            for side in ("before", "after"):
                found = list(graph.glob(f"passes/*_{graph_pass.name}.{side}.txt"))
                assert len(found) == (1 if hook.startswith("joint") else 2)
    (diff,) = graph.glob("passes/*_rewrite_gemms.diff")
    added = [line for line in diff.read_text().splitlines() if line.startswith("+")]
    assert sum("= aten._scaled_mm(" in line for line in added) == 3
    gemms = [(graph / f"{x}.txt").read_text().count("scaled_mm(") for x in ("forward", "backward")]
    assert gemms == [1, 2]
    kernels = [path.read_text() for path in graph.glob("kernels/*.py")]
    assert any("tl_math.sin" in source or "tl.sin" in source for source in kernels)
    for source in kernels:
        assert any(hasattr(x, "arg_names") for x in vars(inductor.import_source(source)).values())
    name = json.loads((out / "report.json").read_text())["sites"][0]["name"]
    assert name == "parts.<script>a&b</script>"

    page = Page(out / "index.html")
    assert name in page.text
    assert "script" not in [tag for tag, _ in page.elements]
    links = [x[key] for _, x in page.elements for key in ("href", "src") if key in x]
    assert all(link.startswith("#") for link in links)
    boxes = [attributes["class"] for tag, attributes in page.elements if tag == "rect"]
    assert (boxes.count("fp8-gemm"), boxes.count("gemm")) == (3, 3)

    assert cli("dump model.py:build --out out/nested --exclude parts.*").status == 0
    assert {path.name for path in graph.iterdir()} == {"dynamo.py", "forward.txt", "backward.txt"}


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_a_second_dump_removes_only_what_the_first_wrote(tmp_path):
    Folder(tmp_path).write({"page": "1", "a/stale": "1", "a/edited": "1"})
    (tmp_path / "a/edited").write_text("mine")
    (tmp_path / "a/notes").write_text("mine")
    Folder(tmp_path).write({"page": "2"})
    assert contents(tmp_path) == {"page": "2", "a/edited": "mine", "a/notes": "mine"}


@pytest.mark.parametrize("name", ["page", "new", "new/inside", "link/inside"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    Folder(out).write({"page": "1", "other": "1"})
    elsewhere.mkdir()
    (out / "link").symlink_to(elsewhere)
    for own in ("page", "new"):
        (out / own).write_text("mine")
    with pytest.raises(UsageError, match="was not written by dump"):
        Folder(out).write({"other": "2", name: "2"})
    assert contents(tmp_path) == {"out/page": "mine", "out/new": "mine", "out/other": "1"}


def test_a_list_that_names_a_file_outside_the_folder_does_not_remove_it(tmp_path):
    Folder(tmp_path / "out").write({"page": "1"})
    (tmp_path / "page").write_text("1")
    (manifest,) = (tmp_path / "out").glob(".*")
    manifest.write_text(manifest.read_text().replace('"page"', '"../page"'))
    Folder(tmp_path / "out").write({})
    assert (tmp_path / "page").exists()
