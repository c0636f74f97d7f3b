import pytest

import gapmed_bayes as gm
from gapmed_bayes.cli.output_directory import open_output_directory
from gapmed_bayes.core import atomic_io


def write_run(path, contents, input_paths=(), command="run"):
    with open_output_directory(path, command, input_paths) as directory:
        directory.write_files(contents, remove_others=True)


def read_visible_files(path):
    return {file.name: file.read_bytes() for file in path.glob("[!.]*")}


def test_output_directory_replaces_only_files_of_earlier_run(tmp_path):
    (tmp_path / "forest_plot_for_paper.pdf").write_bytes(b"user file")
    write_run(tmp_path, {"study.csv": b"other"}, command="study")
    write_run(tmp_path, {"effects.csv": b"old", "forest_rmst.pdf": b"old", "report.docx": b"old"})
    (tmp_path / "report.docx").write_bytes(b"edited")
    write_run(tmp_path, {"effects.csv": b"new"})
    expected = {"effects.csv": b"new", "forest_plot_for_paper.pdf": b"user file", "report.docx": b"edited"}
    assert read_visible_files(tmp_path) == expected | {"study.csv": b"other"}


@pytest.mark.parametrize("kind", ["unrecorded", "edited", "input", "corrupt manifest"])
def test_output_directory_never_overwrites_files_it_does_not_own(kind, tmp_path):
    write_run(tmp_path, {"effects.csv": b"old"} | ({} if kind == "unrecorded" else {"arms.csv": b"old"}))
    if kind in ("unrecorded", "edited"):
        (tmp_path / "arms.csv").write_bytes(b"user file")
    if kind == "corrupt manifest":
        (tmp_path / ".gapmed-run.json").write_text("{")
    expected, input_paths = read_visible_files(tmp_path), [tmp_path / "arms.csv"] * (kind == "input")
    with pytest.raises(gm.ModelError, match=r"overwrite.*arms.csv.*--out"):
        write_run(tmp_path, {"effects.csv": b"new", "arms.csv": b"new"}, input_paths)
    assert read_visible_files(tmp_path) == expected


def test_output_directory_is_locked_by_one_run_at_a_time(tmp_path):
    with open_output_directory(tmp_path, "run", []), pytest.raises(gm.ModelError, match="Another run"):
        write_run(tmp_path, {"effects.csv": b"second"}, command="study")
    write_run(tmp_path, {"effects.csv": b"third"})
    assert read_visible_files(tmp_path) == {"effects.csv": b"third"}


def test_output_directory_recovers_from_run_killed_during_swap(tmp_path, monkeypatch):
    def swap_one_file(path, contents, stale):
        atomic_io.write_bytes(atomic_io.make_temporary_path(path / "new") / "fit.nc", contents["fit.nc"])
        (path / "effects.csv").write_bytes(contents["effects.csv"])
        raise SystemExit

    write_run(tmp_path, {"effects.csv": b"old", "fit.nc": b"old"})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(atomic_io, "replace_files", swap_one_file)
        write_run(tmp_path, {"effects.csv": b"killed", "fit.nc": b"killed"})
    assert list(tmp_path.glob(".*/**/fit.nc")) == []
    write_run(tmp_path, {"effects.csv": b"new", "fit.nc": b"new"})
    assert read_visible_files(tmp_path) == {"effects.csv": b"new", "fit.nc": b"new"}
