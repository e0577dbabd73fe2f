"""Give a folder all of a checkpoint's files or none, and clean up after a killed export."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

_STAGING = ".fp8inductor-export"
_LAST = "config.json"  # moved last: no loader treats a folder without it as a checkpoint


def check_free(folder: Path) -> None:
    """Raise `FileExistsError` unless `folder` is new, or holds only what a killed export left."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise FileExistsError(f"fp8inductor: {folder} exists, and is not a folder")
    if not folder.is_dir():
        return
    ours = _half_moved(folder / _STAGING)
    for file in folder.iterdir():
        if not file.name.startswith(_STAGING) and file not in ours:
            raise FileExistsError(
                f"fp8inductor: {folder} already holds {file.name}. Export to a new or empty folder"
            )


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose files become `folder`'s if the block succeeds."""
    # A folder that exists is not replaced: it may be a mount point, a link or a shell's directory.
    exists = folder.is_dir()
    staging = folder / _STAGING if exists else folder.with_name(f"{_STAGING}-{folder.name[:200]}")
    with _locked(staging, folder):
        _discard(staging)
        try:
            (files := staging / "files").mkdir()
            yield files
            check_free(folder)
            if exists:
                _move_up(staging)
            else:
                files.rename(folder)
        finally:
            _discard(staging)


@contextlib.contextmanager
def _locked(staging: Path, folder: Path) -> Iterator[None]:
    """Create, lock and at last remove `staging`. The system frees the lock of a killed process."""
    staging.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(staging / "lock")
    try:
        with contextlib.suppress(NotImplementedError):  # some network file systems have no locks
            lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"fp8inductor: another export is writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()
        shutil.rmtree(staging, ignore_errors=True)


def _move_up(staging: Path) -> None:
    """Move the files out of `staging`, after listing them so that the move can be undone."""
    files = sorted((staging / "files").iterdir(), key=lambda file: file.name == _LAST)
    (staging / "moving.json").write_text(json.dumps({x.name: x.stat().st_mtime_ns for x in files}))
    for file in files:
        file.rename(staging.parent / file.name)


def _half_moved(staging: Path) -> list[Path]:
    """Return the files that an unfinished move has put in place, and that are unchanged since."""
    if not (staging / "files" / _LAST).exists():
        return []
    try:
        times = json.loads((staging / "moving.json").read_text())
    except (FileNotFoundError, ValueError):  # the move had not begun
        return []
    return [x for x in staging.parent.iterdir() if times.get(x.name) == x.lstat().st_mtime_ns]


def _discard(staging: Path) -> None:
    """Remove the files of an unfinished export."""
    for file in _half_moved(staging):
        if file.is_dir():
            shutil.rmtree(file)
        else:
            file.unlink()
    (staging / "moving.json").unlink(missing_ok=True)
    shutil.rmtree(staging / "files", ignore_errors=True)
