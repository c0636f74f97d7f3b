"""Parsing of numbers, codes and flags, and the matching of keys between sources."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.cli import main
from gapmed_bayes.data.value_parsing import NO_MATCH, align_levels, match_keys
from tests.data.helpers import EVENTS, FRAME_OPTIONS, SUBJECT_OPTIONS, SUBJECTS, WIDE_OPTIONS
from tests.helpers import READ_OPTIONS, allow_fit_warning, fit_model, read_event_frame


@pytest.fixture(scope="module")
def site_rows(trial):
    frame = trial.to_frame()
    return frame.assign(
        site=(frame.id // 2 % 7 + 4).map("{:03d}".format), town=np.array(["Leeds", "York"])[frame.id % 2]
    )


def test_ambiguous_thousands_separator_requires_decimal_option(tmp_path):
    (path := tmp_path / "a.csv").write_text('id,t,status\n1,"1,250",death\n2,12,alive\n')
    with pytest.raises(gm.DataError, match=r"'1,250'.*set decimal"):
        gm.read_events(path, **FRAME_OPTIONS)
    assert [gm.read_events(path, **FRAME_OPTIONS, decimal=decimal).to_frame().stop[0] for decimal in ".,"] == [
        1250,
        1.25,
    ]
    path.write_text("id;t;status;dose\n1;1.250;death;0,5\n2;12;alive;1\n")
    with pytest.raises(gm.DataError, match=r"'1.250'.*set decimal"):
        gm.read_events(path, **FRAME_OPTIONS)


@pytest.mark.parametrize(
    ("query_keys", "known", "expected"),
    [
        ([7, 12], ["012", "007"], [1, 0]),
        (["7.0", "7.0", "8"], [7], [0, 0, NO_MATCH]),
        ([7.0, 1.5], ["1.5", "7"], [1, 0]),
        ([" leeds", "YORK"], ["York", "Leeds"], [1, 0]),
        (["007", "7"], ["7", "007"], [1, 0]),
        (["p7", "1-7", "1.05"], ["01-007", "P007", "1.5"], [1, 0, NO_MATCH]),
        (["1.10"], ["1.1"], [NO_MATCH]),
        ([True, False], [0, 1], [1, 0]),
        ([2**60 + 1], [str(2**60), str(2**60 + 1)], [1]),
    ],
)
def test_match_keys_returns_indices(query_keys, known, expected):
    assert match_keys(query_keys, known, "Ids").tolist() == expected


@pytest.mark.parametrize(("query_keys", "known"), [([7], ["07", "007"]), (["a1", "A1"], ["A1"]), (["07", "007"], [7])])
def test_match_keys_rejects_ambiguous_keys(query_keys, known):
    with pytest.raises(gm.DataError, match="more than one way"):
        match_keys(query_keys, known, "Ids")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_zero_padded_codes_keep_leading_zeros(site_rows, suffix, tmp_path):
    path, rows = tmp_path / f"trial{suffix}", site_rows.query("id < 60")
    rows.to_csv(path, index=False) if suffix == ".csv" else rows.to_excel(path, index=False)
    events = read_event_frame(path)
    assert sorted(set(events.covariates.site)) == ["004", "005", "006", "007", "008", "009", "010"]
    for formula in ("z + C(site)", "z + (1 | site)", gm.Recurrent("z", strata="site")):
        assert len(gm.JointModel(formula).prior_table(events))
    with pytest.raises(gm.DataError, match=r"numeric='site'.*C\(\)"):
        gm.JointModel("z + site").prior_table(events)
    assert sorted(set(read_event_frame(path, numeric="site").covariates.site)) == list(range(4, 11))


def test_zero_padded_status_codes_and_times_are_read(tmp_path):
    (tmp_path / "a.csv").write_text("id,day,status\n1,003,01\n1,010,02\n2,005,00\n")
    events = gm.read_events(tmp_path / "a.csv", id="id", time="day", status="status", recurrent=1, terminal=2)
    assert events.to_frame()[["stop", "event"]].values.tolist() == [[3, "recurrence"], [10, "death"], [5, "censored"]]


def test_population_and_histories_match_fitted_levels(site_rows):
    fit = fit_model(gm.JointModel("z + town + C(site)", time_varying=False), read_event_frame(site_rows))
    exact = pd.DataFrame({"z": 0, "town": ["Leeds", "York"], "site": ["004", "010"]})
    reformatted = exact.assign(town=[" leeds", "YORK"], site=[4, 10])
    effects = [fit.effects("z", 0, 1, times=[1], population=table).summary() for table in (exact, reformatted)]
    pd.testing.assert_frame_equal(*effects)
    histories = [
        read_event_frame(table.assign(id=[1, 2], start=0, stop=0.5, event="censored")) for table in (exact, reformatted)
    ]
    pd.testing.assert_frame_equal(*(fit.predict(table, times=[1]) for table in histories))


@pytest.mark.parametrize("dtype", [object, "string", pd.CategoricalDtype(["b", "", " ", "a"])])
def test_blank_text_is_read_as_missing(dtype):
    subjects = SUBJECTS.assign(site=pd.Series(["", "a", " "], dtype=dtype))
    site = gm.read_events(EVENTS, subjects=subjects, **SUBJECT_OPTIONS).to_frame().drop_duplicates("id").site
    assert site.isna().tolist() == [True, False, True]


@pytest.mark.parametrize("died", [["Y", "N"], ["y", None], ["Y", " "], [1, None], [True, None], ["Yes", "no"]])
def test_read_events_parses_flag_encodings(died):
    subjects = pd.DataFrame({"id": [1, 2], "first": [1, None], "end": [8, 5], "died": died})
    assert gm.read_events(subjects, **WIDE_OPTIONS).to_frame().event.tolist() == ["recurrence", "death", "censored"]


def test_blank_flag_is_false_only_without_explicit_false_values():
    subjects = pd.DataFrame({"id": [1, 2, 3], "first": None, "end": 5, "died": ["Y", None, None]})
    assert gm.read_events(subjects, **WIDE_OPTIONS).summary().value["blanks in 'died' read as no"] == 2
    with pytest.raises(gm.DataError, match=r"'died' must contain.*rows 2"):
        gm.read_events(subjects.assign(died=["Y", "N", None]), **WIDE_OPTIONS)


EQUAL_NUMBERS = [("250.1", "250.10"), ("1e3", "1000"), ("7", "007"), ("1", "1.0"), ("1", "01")]


def write_codes(trial, codes, path):
    """Write 60 subjects with the column `code`, which has the two `codes` and 0 for 20 subjects each."""
    rows = trial.to_frame().query("id < 60")
    rows = rows.assign(code=np.array([*codes, "0"])[rows.id % 3])
    rows.to_csv(path, index=False) if path.suffix == ".csv" else rows.to_excel(path, index=False)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("codes", EQUAL_NUMBERS)
def test_factor_with_equal_numbers_requires_column_type(trial, codes, suffix, tmp_path):
    path = write_codes(trial, codes, tmp_path / f"trial{suffix}")
    events = read_event_frame(path)
    for formula in ("z + C(code)", "z + (1 | code)", gm.Recurrent("z", strata="code")):
        with pytest.raises(gm.DataError, match=r"categorical='code'.*numeric='code'"):
            gm.JointModel(formula).prior_table(events)
    for option, expected in (
        ("categorical", dict.fromkeys([*codes, "0"], 20)),
        ("numeric", {float(codes[0]): 40, 0: 20}),
    ):
        events = read_event_frame(path, **{option: "code"})
        assert events.covariates.code.value_counts().to_dict() == expected
        names = gm.JointModel("z + C(code)", "z", time_varying=False).prior_table(events).index
        assert sum("code" in str(name) for name in names) == len(expected) - 1


@allow_fit_warning
def test_continuous_covariate_may_have_several_spellings(trial, tmp_path):
    events = read_event_frame(write_codes(trial, ("2.5", "2.50"), tmp_path / "trial.csv"))
    assert events.covariates.code.value_counts().to_dict() == {2.5: 40, 0: 20}
    fit = fit_model(gm.JointModel("z + code", time_varying=False), events)
    with pytest.raises(gm.DataError, match="categorical='code'"):
        fit.effects("z", 0, 1, subset={"code": 2.5})


@pytest.mark.parametrize("other_code", ["0", "V10"])
@pytest.mark.parametrize("codes", EQUAL_NUMBERS)
def test_event_codes_that_are_equal_numbers_are_not_merged(codes, other_code, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"id,day,code\n1,1,{codes[0]}\n1,2,{codes[1]}\n1,3,{other_code}\n")
    subjects = pd.DataFrame({"id": [1], "end": 4, "died": 1})
    options = {"id": "id", "time": "day", "exit": "end", "terminal": "died", "status": "code", "other_events": "drop"}
    read_codes = partial(gm.read_events, path, subjects=subjects, **options)
    for day, code in enumerate(codes, 1):
        assert read_codes(recurrent=code, categorical="code").to_frame().stop.tolist() == [day, 4]
    if codes == ("1", "1.0") or (other_code == "0" and codes != ("7", "007")):
        with pytest.raises(gm.DataError, match=r"categorical='code'.*numeric='code'"):
            read_codes(recurrent=codes[0])
    else:
        assert read_codes(recurrent=codes[0]).to_frame().stop.tolist() == [1, 4]
    if other_code == "0":
        assert read_codes(recurrent=float(codes[0]), numeric="code").to_frame().stop.tolist() == [1, 2, 4]


@pytest.mark.parametrize("ids", EQUAL_NUMBERS)
def test_ids_that_are_equal_numbers_are_not_merged(ids, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"id,t,status\n{ids[0]},1,alive\n{ids[1]},2,death\n")
    if ids == ("1", "1.0"):
        with pytest.raises(gm.DataError, match=r"categorical='id'.*numeric='id'"):
            gm.read_events(path, **FRAME_OPTIONS)
    else:
        assert set(gm.read_events(path, **FRAME_OPTIONS).ids) == set(ids)
    assert set(gm.read_events(path, **FRAME_OPTIONS, categorical="id").ids) == set(ids)
    assert gm.read_events(path, **FRAME_OPTIONS, numeric="id").n_subjects == 1


def test_number_matches_only_a_unique_text_level():
    column = pd.Series([250.10, 401.9], name="code")
    assert align_levels(column, ["250.10", "401.9", "V10"], "Levels").tolist() == ["250.10", "401.9"]
    with pytest.raises(gm.DataError, match=r"'250.1', '250.10'.*categorical='code'"):
        align_levels(column, ["250.1", "250.10", "401.9"], "Levels")


def test_analysis_file_applies_categorical_to_data_and_population(trial, tmp_path, capsys):
    write_codes(trial, ("250.1", "250.10"), tmp_path / "trial.csv")
    (tmp_path / "population.csv").write_text("id,code\n1,250.10\n")
    text = """
        model = { recurrent = "z + C(code)" }
        effects = { exposure = "z", reference = 0, comparison = 1, population = "population.csv" }
        [data]
        file = "trial.csv"
    """ + "".join(f"{name} = '{value}'\n" for name, value in READ_OPTIONS.items())
    (path := tmp_path / "trial.toml").write_text(text)
    assert main(["check", str(path)]) == 2
    assert "categorical" in capsys.readouterr().err
    path.write_text(text + "categorical = 'code'")
    assert main(["check", str(path)]) == 0


def test_fractional_event_code_matches_only_a_unique_text_code():
    rows = pd.DataFrame({"id": 1, "t": [1, 2, 3], "status": ["250.10", "V10", "-1.0"]})
    options = {"id": "id", "time": "t", "status": "status", "recurrent": 250.10, "terminal": -1, "censored": "V10"}
    assert gm.read_events(rows, **options).to_frame().stop.tolist() == [1, 3]
    with pytest.raises(gm.DataError, match=r"'250.10', '250.1'.*as text"):
        gm.read_events(rows.replace("V10", "250.1"), **options)


def test_code_cannot_have_two_roles_under_different_spellings():
    rows = pd.DataFrame({"id": [1, 1, 2], "t": [1, 2, 3], "status": [1, 2, 0]})
    with pytest.raises(gm.ModelError, match=r"declared more than once.*0 in 1 rows"):
        gm.read_events(rows, id="id", time="t", status="status", recurrent=[1, "00"], terminal=2)


@pytest.mark.parametrize(("dtype", "first_id"), [("float32", 20_000_000), ("float64", 2**53)])
def test_ids_beyond_float_precision_require_categorical(dtype, first_id):
    rows = pd.DataFrame({"id": np.array([first_id, first_id + 2], dtype), "t": [1, 2], "status": ["alive", "death"]})
    with pytest.raises(gm.DataError, match=r"may have merged.*categorical='id'"):
        gm.read_events(rows, **FRAME_OPTIONS)
    assert gm.read_events(rows, **FRAME_OPTIONS, categorical="id").n_subjects == 2


@allow_fit_warning
def test_blank_site_in_population_is_missing(site_rows):
    fit = fit_model(gm.JointModel("z + (1 | site)", time_varying=False), read_event_frame(site_rows))
    with pytest.raises(gm.DataError, match="'site' is missing for subjects 1"):
        fit.effects("z", 0, 1, times=[1], population=pd.DataFrame({"site": ["004", " "]}))
