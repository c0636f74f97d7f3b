"""A command's output directory. The command locks it, and replaces only files that it wrote itself."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gapmed_bayes.core import atomic_io
from gapmed_bayes.core.errors import ModelError, format_truncated_list

LOCK_NAME = ".gapmed.lock"


class OutputDirectory:
    """A directory with a manifest of the files that one command wrote.

    The command owns a file if the manifest has its name with its current SHA-256, and the file is not an input.
    """

    def __init__(self, path: Path, command: str, input_paths: Iterable[Path]) -> None:
        self.path = path
        self._manifest_path = path / f".gapmed-{command}.json"
        self._input_paths = [input_path for input_path in input_paths if input_path.exists()]

    @property
    def has_earlier_results(self) -> bool:
        manifest = self._read_manifest()
        return any(self._is_owned(name, manifest) for name in manifest)

    def validate_names(self, names: Iterable[str]) -> None:
        """Raise a `ModelError` if a file with one of these names exists, and the command does not own it."""
        manifest = self._read_manifest()
        conflicts = [name for name in names if (self.path / name).exists(follow_symlinks=False)]
        conflicts = [name for name in conflicts if not self._is_owned(name, manifest)]
        if inputs := [name for name in conflicts if self._is_input(name)]:
            raise ModelError(
                f"The results would overwrite the input {format_truncated_list(inputs)} in {self.path}. "
                "Choose another --out."
            )
        if conflicts:
            raise ModelError(
                f"The results would overwrite {format_truncated_list(conflicts)} in {self.path}, "
                "which no earlier run recorded, or which changed since. Move or delete them, or choose another --out."
            )

    def write_files(self, contents: Mapping[str, bytes], *, remove_others: bool = False) -> None:
        """Write all the files or none. With `remove_others`, also delete the other files that the command owns."""
        self.validate_names(contents)
        manifest = self._read_manifest()
        owned_hashes = {name: [_hash_file(self.path / name)] for name in manifest if self._is_owned(name, manifest)}
        new_hashes = {name: [hashlib.sha256(content).hexdigest()] for name, content in contents.items()}
        # Both versions are recorded first, so that the manifest stays valid if the process is killed at any step.
        self._write_manifest(
            {name: owned_hashes.get(name, []) + new_hashes.get(name, []) for name in owned_hashes | new_hashes}
        )
        atomic_io.replace_files(self.path, contents, stale=owned_hashes if remove_others else ())
        self._write_manifest(new_hashes if remove_others else owned_hashes | new_hashes)

    def _is_owned(self, name: str, manifest: Mapping[str, Collection[str]]) -> bool:
        path = self.path / name
        is_regular_file = path.name == name and path.is_file(follow_symlinks=False)
        return is_regular_file and name in manifest and not self._is_input(name) and _hash_file(path) in manifest[name]

    def _is_input(self, name: str) -> bool:
        path = self.path / name
        return path.exists() and any(path.samefile(input_path) for input_path in self._input_paths)

    def _read_manifest(self) -> dict[str, list[str]]:
        """Return the SHA-256 digests by file name. A missing or corrupt manifest is read as empty."""
        try:
            return dict(json.loads(self._manifest_path.read_bytes()))
        except FileNotFoundError, ValueError, TypeError:
            return {}

    def _write_manifest(self, manifest: Mapping[str, list[str]]) -> None:
        atomic_io.write_bytes(self._manifest_path, json.dumps(manifest, indent=1).encode())


@contextmanager
def open_output_directory(path: Path, command: str, input_paths: Iterable[Path]) -> Iterator[OutputDirectory]:
    """Create and lock the directory. The system releases the lock if the process is killed."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK_NAME).acquire(blocking=False)
    except Timeout:
        raise ModelError(f"Another run is writing to {path}. Wait for it to end, or choose another --out.") from None
    with lock:
        _remove_staging_directories(path)
        try:
            yield OutputDirectory(path, command, input_paths)
        finally:
            _remove_staging_directories(path)


def _remove_staging_directories(path: Path) -> None:
    """Remove the staging directories of an interrupted `replace_files`, which may hold subject-level data."""
    for staging_directory in atomic_io.list_staging_directories(path):
        shutil.rmtree(staging_directory)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
