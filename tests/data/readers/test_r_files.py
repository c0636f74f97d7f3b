"""Reading of R's .rds and .rda files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rdata
from rdata.conversion import convert_python_to_r_data, convert_python_to_r_object
from rdata.unparser import unparse_file

import gapmed_bayes as gm
from tests.data.helpers import BASE_ROWS, DATE_OPTIONS, assert_rejected_only_if_used, read_frame

pytestmark = pytest.mark.filterwarnings("error")

FILES_DIRECTORY = Path(__file__).parent / "files"


def write_rds(path, name, values, **attributes):
    """Write `BASE_ROWS` to `path`, with column `name` replaced by an R vector that has these `attributes`."""
    frame = BASE_ROWS.assign(**{"entered": pd.array(["2020-01-01"] * 3, "string[python]"), name: 0.0})
    data = convert_python_to_r_data(frame)
    vector = convert_python_to_r_object(np.array(values))
    pairs = {key.rstrip("_"): np.atleast_1d(value) for key, value in attributes.items()}
    # A workspace is a pairlist, as attributes are.
    vector.attributes = convert_python_to_r_data(pairs, file_type="rda").object
    vector.info.attributes = vector.info.object = True
    data.object.value[frame.columns.get_loc(name)] = vector
    unparse_file(path, data)
    return path


def test_rds_reader_reads_files_written_by_r():
    labelled = read_frame(FILES_DIRECTORY / "labelled.rds").groupby("id").first()
    assert labelled.z.tolist() == pytest.approx([60, np.nan, 70], nan_ok=True)  # 999 is declared missing
    assert labelled.w.tolist() == ["A", "B", "C"]
    assert labelled.ch[3] == "é"
    assert read_frame(FILES_DIRECTORY / "integer64.rds").z.tolist() == pytest.approx([5, 5, 7, np.nan], nan_ok=True)
    assert read_frame(FILES_DIRECTORY / "tokyo.rds", **DATE_OPTIONS | {"entry": "e"}).stop.tolist() == [
        1,
        2,
        3,
        4,
    ]  # midnights, after a plain date
    assert_rejected_only_if_used(FILES_DIRECTORY / "matrix_column.rds", "y", "matrix")


def test_rds_reader_converts_r_classes(tmp_path):
    path = tmp_path / "a.rds"
    write_rds(path, "t", [7.0, 14, 21], class_="difftime", units="days")
    assert read_frame(path).stop.tolist() == [7, 14, 21]
    assert read_frame(path, time_unit="weeks").stop.tolist() == [1, 2, 3]
    write_rds(path, "x", np.int32([2, 1, 2]), class_=["ordered", "factor"], levels=["low", "high"])
    assert read_frame(path).x.tolist() == ["high", "low", "high"]
    assert read_frame(path).x.cat.categories.tolist() == ["low", "high"]
    write_rds(path, "x", [1.0, 98, 99], class_=["haven_labelled_spss", "haven_labelled"], na_range=[98.0, np.inf])
    assert read_frame(path).x.isna().tolist() == [False, True, True]
    write_rds(path, "x", [1.0, 2, 3], dim=np.int32([3, 1]))  # from scale()
    assert read_frame(path).x.tolist() == [1, 2, 3]
    assert_rejected_only_if_used(write_rds(path, "x", [1.0, 2, 3], class_="yearmon"), "x", "yearmon")


def test_rds_reader_accepts_times_without_zone_only_at_midnight(tmp_path):
    midnights = pd.Timestamp("2020-01-01").timestamp() + 86400 * np.array([1.0, 2, 3])
    path = write_rds(tmp_path / "a.rds", "t", midnights, class_=["POSIXct", "POSIXt"], tzone="")
    assert read_frame(path, **DATE_OPTIONS).stop.tolist() == [1, 2, 3]
    write_rds(path, "t", midnights - 9 * 3600, class_=["POSIXct", "POSIXt"])
    with pytest.raises(gm.DataError, match="no time zone"):
        read_frame(path, **DATE_OPTIONS)


@pytest.mark.parametrize("name", ["a.rda", "a.RData"])
def test_rdata_reader_selects_data_frame_from_workspace(tmp_path, name):
    rdata.write_rda(path := tmp_path / name, {"seed": 1, "notes": pd.DataFrame({"a": [1]}), "trial": BASE_ROWS})
    assert read_frame(path).stop.tolist() == [1.125, 2, 3.375]
    rdata.write_rda(path, {"all": BASE_ROWS, "some": BASE_ROWS[:2]})
    assert len(read_frame(path, sheet="some")) == 2
    with pytest.raises(gm.DataError, match=r"sheet=.*all, some"):
        read_frame(path)
