"""Reading of text files, workbooks, data frames and the files of statistical packages."""

import contextlib
import datetime
import os
import random
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import rdata

import gapmed_bayes as gm
from gapmed_bayes.core.errors import LIMITS
from tests.data.helpers import (
    BASE_ROWS,
    DATE_OPTIONS,
    EVENTS,
    FRAME,
    FRAME_OPTIONS,
    SUBJECT_OPTIONS,
    SUBJECTS,
    assert_matches_frame,
    assert_rejected_only_if_used,
    read_frame,
)
from tests.helpers import read_event_frame

pytestmark = pytest.mark.filterwarnings("error")

CSV = FRAME.to_csv(index=False)


def write_workbook(frame, path):
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Notes": ["See the next sheet"]}).to_excel(workbook, sheet_name="About", index=False)
        frame.to_excel(workbook, sheet_name="Data", index=False, startrow=2, startcol=1)


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.encode("utf-8-sig"),
        CSV.replace("\n", "\r\n").encode("cp1252"),
        CSV.replace("\n", "\r").encode(),
        FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
        FRAME.to_csv(index=False, sep=";", decimal=",").encode(),
        FRAME.to_csv(index=False, decimal=",").encode(),
        f"sep=;\n{FRAME.to_csv(index=False, sep=';')}".encode(),
        f"Trial export, January\n\nid,17\n{CSV}\n,,,,\n  \n".encode(),
        CSV.replace(",", " , ").replace("\n", ",\n\n").encode(),
        CSV.replace("id,t,status", "ID,T,Status").replace("Death", "DEATH", 1).encode(),
        FRAME.to_csv(na_rep="NA", quoting=2).encode(),
        FRAME.to_csv(na_rep="NA", sep=" ", index_label=False).encode(),
        FRAME.to_csv(index=False, na_rep=".").encode(),
        CSV.replace("1250.25", '"1,250.25"').encode(),
        FRAME.to_csv(index=False, sep=";", decimal=",").replace("1250,25", "1.250,25").encode(),
        FRAME.to_csv(index=False, sep=";", decimal=",").replace("1250,25", "1\u00a0250,25").encode(),
    ],
)
def test_read_events_parses_text_dialects_and_encodings(tmp_path, content):
    (tmp_path / "trial.CSV").write_bytes(content)
    assert_matches_frame(tmp_path / "trial.CSV")


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".xlsx", write_workbook),
        (".parquet", pd.DataFrame.to_parquet),
        (".xpt", pyreadstat.write_xport),
        (".dta", pyreadstat.write_dta),
        (".sav", pyreadstat.write_sav),
        (
            ".rds",
            lambda frame, path: rdata.write_rds(
                path, frame.astype(dict.fromkeys(["id", "status", "town"], "string[python]"))
            ),
        ),
    ],
)
def test_read_events_reads_binary_formats(tmp_path, suffix, write):
    write(FRAME, path := str(tmp_path / f"trial{suffix}"))
    assert_matches_frame(path)


def test_read_events_accepts_polars_frame_and_id_index():
    assert_matches_frame(pl.from_pandas(FRAME))
    assert_matches_frame(FRAME.set_index("id"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "id,t,status\n", "no rows"),
        ("a.csv", "id,t,t,status\n1,2,3,death\n", "More than one column is named 't'"),
        ("a.csv", "id,t,status\n1,2,death\n\n2,,death\n", "missing in rows 4"),
        ("a.csv", "id,t,status\n1,2,death\n2,2,5,death\n3,2,death\n4,1,death\n", "Rows 3 have more cells"),
        ("a.pkl", "x", "file type"),
        ("a.xlsx", "x", "cannot be read"),
    ],
)
def test_read_events_rejects_malformed_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(gm.DataError, match=message):
        gm.read_events(tmp_path / name, **FRAME_OPTIONS)


def test_read_events_enforces_row_limit(monkeypatch):
    monkeypatch.setitem(LIMITS, "rows", 3)
    with pytest.raises(gm.DataError, match="limit on rows is 3"):
        gm.read_events(FRAME, **FRAME_OPTIONS)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".csv", lambda frame, path: frame.to_csv(path, index=False)),
        (".xlsx", write_workbook),
        (".parquet", pd.DataFrame.to_parquet),
        (".dta", pyreadstat.write_dta),
    ],
)
def test_fuzzed_files_raise_only_data_or_model_errors(tmp_path, suffix, write):
    rng, path, accepted_count = random.Random(1), tmp_path / f"a{suffix}", 0
    write(FRAME, str(path))
    original = path.read_bytes()
    for _ in range(300 if suffix == ".csv" else 40):
        content = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(content))
            content[index : index + rng.randint(0, 2)] = rng.choice(
                [b"", b",", b";", b'"', b"\n", b"-", b"e9", b"\xff", b"\0", b"1", b"NA", b"inf"]
            )
        path.write_bytes(content)
        with contextlib.suppress(gm.DataError, gm.ModelError):
            accepted_count += gm.read_events(path, **FRAME_OPTIONS).n_subjects > 0
    assert accepted_count > 0 or suffix != ".csv"


def test_read_events_reads_two_tables_from_one_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "trial.xlsx") as workbook:
        EVENTS.to_excel(workbook, sheet_name="events", index=False)
        SUBJECTS.to_excel(workbook, sheet_name="subjects", index=False)
    events = gm.read_events(path, subjects=path, sheet="events", subjects_sheet="subjects", **SUBJECT_OPTIONS)
    assert events.to_frame().stop.tolist() == [2, 5, 9, 4, 8, 7]


def test_empty_csv_line_does_not_change_dtypes(tmp_path):
    (path := tmp_path / "subjects.csv").write_text("id,end,died,trt,k\n1,9,1,TRUE,1\n\n2,8,0,FALSE,2\n")
    events = gm.read_events(EVENTS, subjects=path, **SUBJECT_OPTIONS)
    assert [dtype.kind for dtype in events.to_frame()[["trt", "k"]].dtypes] == ["b", "i"]
    assert events.summary().value["empty rows skipped"] == 1


def test_na_among_short_codes_is_rejected_only_if_used(trial, tmp_path):
    rows = trial.to_frame()
    rows.assign(region=np.array(["NA", "EU", "LA"])[rows.id % 3], sex=np.array(["NA", "F", "M"])[rows.id % 3]).to_csv(
        path := tmp_path / "a.csv", index=False
    )
    assert read_event_frame(path).covariates.sex.isna().sum() == 134
    with pytest.raises(gm.DataError, match="na_text='level' or na_text='missing'"):
        gm.JointModel("z + region").prior_table(read_event_frame(path))
    assert (read_event_frame(path, na_text="level").covariates.region == "NA").sum() == 134
    assert read_event_frame(path, na_text="missing").covariates.region.isna().sum() == 134


def test_workbook_formula_without_result_is_rejected_only_if_used(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["id", "exit", "died", "first", "second"], [1, 9, 1, 2, 5], [2, 8, 0, 3, "=D3+1"]):
        workbook.active.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    assert gm.read_events(path, id="id", exit="exit", terminal="died", recurrent="first").n_recurrences == 2
    with pytest.raises(gm.DataError, match=r"'second'.*formulas in rows 3"):
        gm.read_events(path, id="id", exit="exit", terminal="died", recurrent=["first", "second"])


@pytest.mark.skipif("GAPMED_SAS_SAMPLE_DIR" not in os.environ, reason="needs pyreadstat's sample with a catalogue")
def test_sas_catalogue_labels_are_applied():
    subjects = Path(os.environ["GAPMED_SAS_SAMPLE_DIR"], "data.sas7bdat")
    events = pd.DataFrame({"ID": ["ID1"], "day": [0.5]})
    result = gm.read_events(events, subjects=subjects, id="ID", time="day", exit="SEXA", terminal="Female",
                          subjects_status="SEXB", censored="Male")  # fmt: skip
    assert result.to_frame().event.tolist() == ["recurrence", "censored", "death", "censored"]


def test_leading_zeros_keep_ids_distinct(tmp_path):
    (tmp_path / "a.csv").write_text("id,t,s\n007,1,2\n7,2,2\n")
    assert gm.read_events(tmp_path / "a.csv", id="id", time="t", status="s", recurrent=1, terminal=2).n_subjects == 2


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_workbook_cells_keep_their_types(tmp_path, decimal):
    text_cell = "2,5" if decimal == "," else "2.5"
    frame = BASE_ROWS.assign(dose=[1.125, text_cell, "NA"], flag=[True, False, True], small=1e-7)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    rows = read_frame(tmp_path / "a.xlsx", decimal=decimal)
    assert rows.stop.tolist() == [1.125, 2, 3.375]
    assert rows.dose.tolist() == pytest.approx([1.125, 2.5, np.nan], nan_ok=True)
    assert (rows.flag.dtype, rows.small[0]) == (bool, 1e-7)


def test_workbook_reader_parses_dates_and_rejects_error_cells(tmp_path):
    frame = BASE_ROWS.assign(
        entered=datetime.date(2020, 1, 1), t=[datetime.datetime(2020, 1, 2), "2020-01-03", "15/01/2020"]
    )
    frame.to_excel(path := tmp_path / "a.xlsx", index=False)
    assert read_frame(path, **DATE_OPTIONS).stop.tolist() == [1, 2, 14]
    BASE_ROWS.assign(first=[1, "#VALUE!", None]).to_excel(path, index=False)
    with pytest.raises(gm.DataError, match="#VALUE!"):
        gm.read_events(path, id="id", exit="t", status="s", recurrent="first", terminal=2)


def test_frames_and_parquet_preserve_decimals_and_factors(tmp_path):
    frame = BASE_ROWS.assign(
        id=[Decimal(10**19 + k) for k in range(3)],
        t=[Decimal("1.125"), Decimal(2), Decimal("3.375")],
        dose=[Decimal("2.5"), None, Decimal(10)],
        grade=pd.Categorical(["low", "high", "low"], ["low", "high"]),
        site=pd.Categorical([7, 3, 7]),
        country=["NA", "ZA", "NA"],
    )
    frame.to_parquet(path := tmp_path / "a.parquet")
    for source in (frame, path, pl.read_parquet(path), pd.read_parquet(path, dtype_backend="pyarrow")):
        rows = read_frame(source)
        assert rows.stop.tolist() == [1.125, 2, 3.375]
        assert rows.dose.tolist() == pytest.approx([2.5, np.nan, 10], nan_ok=True)
        assert rows.country.tolist() == ["NA", "ZA", "NA"]
    assert read_frame(path).grade.cat.categories.tolist() == ["low", "high"]
    assert read_frame(path).site.dtype == "category"


@pytest.mark.parametrize("cells", [[[1, 2], [3], []], [{"a": 1}] * 3, [b"a", b"b", b"c"], [datetime.time(8)] * 3])
def test_unsupported_parquet_column_is_rejected_only_if_used(tmp_path, cells):
    BASE_ROWS.assign(unsupported=cells).to_parquet(tmp_path / "a.parquet")
    assert_rejected_only_if_used(tmp_path / "a.parquet", "unsupported", "Recode")


def test_levels_differing_only_in_type_are_rejected_only_if_used():
    assert_rejected_only_if_used(
        BASE_ROWS.assign(unsupported=pd.Categorical([1, "1", "a"])), "unsupported", "same text but different types"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8", "UTF8"])
def test_csv_reader_accepts_explicit_encoding(tmp_path, encoding):
    BASE_ROWS.assign(town="Łódź").to_csv(tmp_path / "a.csv", index=False, encoding="utf-8-sig")
    assert read_frame(tmp_path / "a.csv", encoding=encoding).town[0] == "Łódź"


@pytest.mark.parametrize(("suffix", "write"), [(".dta", pyreadstat.write_dta), (".sav", pyreadstat.write_sav)])
def test_stata_and_spss_readers_apply_value_labels(tmp_path, suffix, write):
    frame = BASE_ROWS.assign(dose=[10, -1, 5], age=[60, 999, 70], died=[1, 2, 2], vital=[0, 1, 1], first=np.nan)
    labels = {
        "dose": {10: "high", 5: "low", -1: "none"},
        "age": {999: "Unknown"},
        "died": {1: "Yes", 2: "No"},
        "vital": {0: "Dead", 1: "Alive"},
    }
    write(frame, path := str(tmp_path / f"a{suffix}"), variable_value_labels=labels)
    assert read_frame(path).dose.cat.categories.tolist() == ["none", "low", "high"]
    assert_rejected_only_if_used(path, "age", "999")
    wide_options = {"id": "id", "exit": "t", "recurrent": "first"}
    assert gm.read_events(path, **wide_options, terminal="died").n_terminal == 1
    with pytest.raises(gm.DataError, match="marks censoring"):
        gm.read_events(path, **wide_options, terminal="vital")


def test_declared_missing_codes_are_read_as_missing(tmp_path):
    frame = BASE_ROWS.assign(age=[60, 999, 70])
    pyreadstat.write_sav(frame, tmp_path / "a.sav", missing_ranges={"age": [999]})
    frame = BASE_ROWS.assign(age=[1, "a", 2])
    labels = {"age": {1: "young", 2: "old", "a": "refused"}}
    pyreadstat.write_dta(frame, tmp_path / "a.dta", missing_user_values={"age": ["a"]}, variable_value_labels=labels)
    for name in ("a.sav", "a.dta"):
        assert read_frame(tmp_path / name).age.isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("write", "suffix", "display_format", "entry_count", "units_per_day"),
    [
        (pyreadstat.write_dta, ".dta", "%tdDD/NN/CCYY", 21915, 1),
        (pyreadstat.write_dta, ".dta", "%-td", 21915, 1),
        (pyreadstat.write_dta, ".dta", "%tcCCYY-NN-DD_HH:MM", 21915 * 86_400_000, 86_400_000),
        (pyreadstat.write_xport, ".xpt", "WORDDATE18.", 21915, 1),
        (pyreadstat.write_xport, ".xpt", "E8601DA10.", 21915, 1),
        (pyreadstat.write_xport, ".xpt", "DTDATE9.", 21915 * 86400, 86400),
        (pyreadstat.write_sav, ".sav", "EDATE10", 13_797_216_000, 86400),
    ],
)
def test_stata_sas_and_spss_date_formats_are_parsed(
    tmp_path, write, suffix, display_format, entry_count, units_per_day
):
    frame = BASE_ROWS.assign(entered="2020-01-01", t=entry_count + units_per_day * np.array([1.0, 5, 45]), unused=1e20)
    write(frame, path := str(tmp_path / f"a{suffix}"), variable_format={"t": display_format, "unused": display_format})
    assert read_frame(path, **DATE_OPTIONS).stop.tolist() == [1, 5, 45]
    with pytest.raises(gm.DataError, match="'t' contains dates"):
        read_frame(path)


def test_sas_format_with_width_resolves_value_labels(tmp_path, monkeypatch):
    """No library writes catalogues, so `read_sas7bcat` is mocked."""
    labels = {"$B.": {"f": "Female", "m": "Male"}, "ARM2G.": {1.0: "Placebo", 2.0: "Drug", "A": "Not dosed"}}
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: (None, SimpleNamespace(value_labels=labels)))
    (tmp_path / "formats.sas7bcat").touch()
    frame = BASE_ROWS.assign(sex=["m", "f", "m"], arm=[2, 1, 1])
    pyreadstat.write_xport(frame, path := str(tmp_path / "a.xpt"), variable_format={"sex": "$B6.", "arm": "ARM2G8."})
    assert read_frame(path).sex.tolist() == ["Male", "Female", "Male"]
    assert read_frame(path).arm.cat.categories.tolist() == ["Placebo", "Drug"]
