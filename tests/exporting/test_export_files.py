"""How an export reaches its folder: shards, failures, kills and other writers."""

import json
import os
import signal
import warnings
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import fp8inductor
from fp8inductor.exporting import files, staging
from tests.distributed import ranks
from tests.exporting.test_export import DOWN, Layer, assert_loads, contents, exported
from tests.models import llama


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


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


def export_until_killed(folder, function):
    """Exports, and sends this process SIGTERM once `function` has returned for a first file."""
    owner = files if function == "save_file" else Path
    original = getattr(owner, function)

    def killing(*args, **kwargs):
        result = original(*args, **kwargs)
        if owner is files or args[1].parent == folder:
            os.kill(os.getpid(), signal.SIGTERM)
        return result

    setattr(owner, function, killing)
    fp8inductor.export(Layer(32, 32), folder)


def kill_an_export(folder, function):
    process = ranks._context.Process(target=export_until_killed, args=(folder, function))
    process.start()
    process.join(200)
    assert process.exitcode == -signal.SIGTERM and not (folder / "config.json").exists()


@pytest.mark.parametrize(
    ("exists", "function"), [(False, "save_file"), (True, "save_file"), (True, "rename")]
)
def test_a_second_try_clears_up_after_a_killed_export(exists, function, out):
    if exists:
        out.mkdir()
    kill_an_export(out, function)
    assert list(out.parent.rglob("model.safetensors" if function == "rename" else "0.part"))
    assert exported(Layer(64, 32), out)["proj.weight"][1] == (32, 64)
    left = {x.name for x in out.parent.rglob("*")}
    assert left == {"out", "config.json", "model.safetensors"}


def test_a_file_that_replaced_a_killed_exports_is_kept(out, monkeypatch):
    out.mkdir()
    rename = Path.rename

    def failing(file, target):
        if target.name == "config.json":
            raise KeyboardInterrupt
        return rename(file, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", failing)
        patch.setattr(staging, "_discard", lambda _: None)  # a kill runs no clean-up
        patch.setattr(staging.shutil, "rmtree", lambda *_, **__: None)
        fp8inductor.export(Layer(32, 32), out)
    staging.check_free(out)
    (out / "model.safetensors").write_text("mine")
    os.utime(out / "model.safetensors", ns=(0, 0))
    with pytest.raises(FileExistsError, match=r"already holds model\.safetensors"):
        fp8inductor.export(Layer(32, 32), out)
    assert (out / "model.safetensors").read_text() == "mine"


@pytest.mark.parametrize("exists", [False, True])
def test_a_running_export_is_not_taken_for_a_killed_one(exists, out):
    if exists:
        out.mkdir()
    with staging.staged(out) as hidden:
        (hidden / "config.json").write_text("first")
        with pytest.raises(FileExistsError, match="another export is writing"):
            fp8inductor.export(Layer(32, 32), out)
    assert (out / "config.json").read_text() == "first"
