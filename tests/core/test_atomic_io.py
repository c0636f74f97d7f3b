import os
from pathlib import Path

import pytest

from gapmed_bayes.core import atomic_io


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("owner", "name", "failing_call"),
    [(os, "fsync", 1), (os, "fsync", 2), *((Path, "replace", k) for k in range(1, 7))],
)
def test_replace_files_keeps_old_files_on_failure_at_any_step(tmp_path, monkeypatch, owner, name, failing_call):
    atomic_io.replace_files(tmp_path, {"a": b"old", "stale": b"old", "notes": b"user file"}, ())
    expected, original, calls = read_files(tmp_path), getattr(owner, name), []

    def raise_disk_full(*arguments):
        calls.append(1)
        if len(calls) == failing_call:
            raise OSError(28, "No space left on device")
        return original(*arguments)

    monkeypatch.setattr(owner, name, raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        atomic_io.replace_files(tmp_path, {"a": b"new", "b": b"new"}, ["stale"])
    assert read_files(tmp_path) == expected
    atomic_io.replace_files(tmp_path, {"a": b"new", "b": b"new"}, ["stale"])
    assert read_files(tmp_path) == {"a": b"new", "b": b"new", "notes": b"user file"}
