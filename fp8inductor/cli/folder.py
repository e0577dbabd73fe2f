"""The output folder of `dump`, which replaces and removes only the files that it wrote itself."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .errors import UsageError, file_access

_MANIFEST = ".fp8inductor-dump.json"
_FORMAT_VERSION = 1


class Folder:
    def __init__(self, root: Path) -> None:
        """Check that the folder is writable, so that `dump` fails before its slow trace."""
        self._root = root
        with file_access(f"write to {self._root}"):
            nearest = next(p for p in (root, *root.absolute().parents) if os.path.lexists(p))
            tempfile.TemporaryFile(dir=nearest).close()
            self._manifest = self._read_manifest()

    def write(self, files: Mapping[str, str]) -> None:
        contents = {name: text.encode(errors="backslashreplace") for name, text in files.items()}
        with file_access(f"write to {self._root}"):
            ours = {name: digest for name, digest in self._manifest.items() if self._is_ours(name)}
            for name in contents:
                if name not in ours and self._is_taken(name):
                    raise UsageError(
                        f"{self._root / name} was not written by dump, or has changed since. "
                        "Move it, or choose another --out"
                    )
            self._root.mkdir(parents=True, exist_ok=True)
            for name in ours:
                self._remove(name)
            # Write the manifest first, so that it lists the files of an interrupted dump too.
            digests = {name: _digest(content) for name, content in contents.items()}
            manifest = {"format_version": _FORMAT_VERSION, "files": digests}
            (self._root / _MANIFEST).write_text(json.dumps(manifest, indent=2))
            for name, content in contents.items():
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                (self._root / name).write_bytes(content)

    def _read_manifest(self) -> dict[str, str]:
        path = self._root / _MANIFEST
        if not os.path.lexists(path):
            return {}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if self._is_inside(_MANIFEST):
                return dict(json.loads(path.read_bytes())["files"])
        raise UsageError(f"{path} is not dump's list of files. Move it, or choose another --out")

    def _is_inside(self, name: str) -> bool:
        """Return whether the name stays inside the folder, and passes through no symlink."""
        root = self._root.resolve()
        return (root / name).resolve() == root / name and (root / name).is_relative_to(root)

    def _is_ours(self, name: str) -> bool:
        path = self._root / name
        intact = self._is_inside(name) and path.is_file()
        return intact and _digest(path.read_bytes()) == self._manifest[name]

    def _is_taken(self, name: str) -> bool:
        blocked = any((self._root / parent).is_file() for parent in Path(name).parents)
        return blocked or os.path.lexists(self._root / name) or not self._is_inside(name)

    def _remove(self, name: str) -> None:
        (self._root / name).unlink()
        for parent in Path(name).parents[:-1]:
            if not any((self._root / parent).iterdir()):
                (self._root / parent).rmdir()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
