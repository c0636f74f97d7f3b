"""Atomic file writes, which either complete or leave the previous contents intact."""

import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path


def make_temporary_path(path: Path) -> Path:
    """Return a new hidden path in the directory of `path`, so that a rename cannot cross file systems."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def list_staging_directories(directory: Path) -> list[Path]:
    """Return the hidden directories in which `replace_files` keeps the new and the old files."""
    return [path for name in ("new", "old") for path in directory.glob(f".{name}.????????.partial/")]


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_files(directory: Path, contents: Mapping[str, bytes], stale: Iterable[str]) -> None:
    """Write `contents` to `directory` and delete the `stale` files, rolling back on an error.

    All new files are staged first, and all old files are moved out before a new one is moved in.
    """
    new_directory = make_temporary_path(directory / "new")
    old_directory = make_temporary_path(directory / "old")
    moved: list[tuple[Path, Path]] = []
    try:
        for name, content in contents.items():
            write_bytes(new_directory / name, content)
        old_directory.mkdir()
        old_moves = [
            (directory / name, old_directory / name) for name in {*stale, *contents} if (directory / name).is_file()
        ]
        for source, target in (*old_moves, *((new_directory / name, directory / name) for name in contents)):
            source.replace(target)
            moved.append((source, target))
    except BaseException:
        for source, target in reversed(moved):
            target.replace(source)
        shutil.rmtree(new_directory, ignore_errors=True)
        shutil.rmtree(old_directory, ignore_errors=True)
        raise
    new_directory.rmdir()
    shutil.rmtree(old_directory)
