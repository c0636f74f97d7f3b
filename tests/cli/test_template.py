import re
import shutil
import tomllib

import pandas as pd
import pytest

from gapmed_bayes.cli.config import read_analysis
from gapmed_bayes.data.datasets import locate_file
from tests.cli.helpers import run_cli
from tests.public_data import simulate_intensive_care


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("pid,time,status", {"id": "pid", "time": "time"}),
        ("PTNUM,Tstart,Tstop", {"id": "PTNUM", "start": "Tstart", "time": "Tstop"}),
        ("STUDYID,SUBJID,USUBJID,AVAL", {"id": "USUBJID", "time": "AVAL"}),
        ("id,t.start,t.stop,time", {"id": "id", "start": "t.start", "time": "t.stop"}),
        ("Patient ID,time0,time1,gap.time", {"id": "Patient ID", "start": "time0", "time": "time1"}),
        ("subject,start,end", {"id": "subject", "start": "start", "time": "end"}),
        ("lipid,time1,time2", {}),
        ("pid,patid,stop", {"time": "stop"}),
    ],
)
def test_init_detects_common_column_names(tmp_path, header, expected):
    column_count = header.count(",") + 1
    (tmp_path / "a.csv").write_text("\n".join([header, ",".join("1" * column_count), ",".join("2" * column_count)]))
    assert run_cli("init", tmp_path / "a.csv") == 0
    assert tomllib.loads((tmp_path / "a.toml").read_text("utf-8"))["data"] == {"file": "a.csv"} | expected


def test_init_lists_status_codes_without_assigning_them(directory, capsys):
    assert run_cli("init", directory / "trial.csv") == 0
    text = (directory / "trial.toml").read_text("utf-8")
    assert tomllib.loads(text)["data"] == {"file": "trial.csv", "id": "id", "time": "stop", "start": "start"}
    assert '"death" (' in text
    assert run_cli("check", directory / "trial.toml") == 2
    assert "terminal: This is required" in capsys.readouterr().err
    assert run_cli("init", directory / "trial.csv") == 2


def enable_template_options(path, sections):
    """Uncomment and set options that the template offers. A value of None keeps the template's suggestion."""
    text = path.read_text("utf-8")
    for table, options in sections.items():
        before, header, after = text.partition(f"\n[{table}]\n")
        for option, value in options.items():
            after, match_count = re.subn(
                rf'^# {option} = ("[^"]*"|\S+)', f"{option} = {value or r'\1'}", after, count=1, flags=re.MULTILINE
            )
            assert match_count, f"The template does not offer {option}."
        text = before + header + after
    path.write_text(text, "utf-8")


def build_analysis_sections(exposure, reference, comparison, times, **overrides):
    effects = {"exposure": f'"{exposure}"', "reference": reference, "comparison": comparison, "times": times}
    return {"model": {"recurrent": f'"{exposure}"'}, "effects": effects | overrides}


INTENSIVE_CARE, INTENSIVE_CARE_COUNTS = simulate_intensive_care()
DATASET_CASES = {
    "intensive care": (
        {"time_unit": '"days"', "recurrent": '"del"', "terminal": '{ death = "death", discharge = "discharge" }'}
        | {"holes": None, "index_event": None, "index_window": "0.01", "end_window": "0.01", "deaths_at_end": None},
        build_analysis_sections("treatment", "0", "1", "[7, 14, 28]", scale='"cumulative_incidence"')
        | {"model": {"recurrent": '"treatment"', "terminal": '{ death = "treatment", discharge = "treatment" }'}},
        (300, INTENSIVE_CARE_COUNTS["onsets"], 300 - INTENSIVE_CARE_COUNTS["at_end"]),
    ),
    "prothr": (
        {"time_unit": '"days"', "recurrent": "2", "terminal": "3", "happened": None, "ties": '"recurrence_first"'},
        build_analysis_sections("treat", '"Placebo"', '"Prednisone"', "[365, 1095, 1825]"),
        (488, 274, 292),
    ),
    "colon": (
        {"time_unit": '"days"', "recurrent": "1", "terminal": "2", "happened": None, "ties": '"separate"'},
        build_analysis_sections("rx", '"Obs"', '"Lev+5FU"', "[365, 1095, 1825]"),
        (929, 468, 452),
    ),
    "bladder1": (
        {"time_unit": '"months"', "status": '"status"', "recurrent": "1", "terminal": "[2, 3]"},
        build_analysis_sections("treatment", '"placebo"', '"thiotepa"', "[12, 24, 48]"),
        (118, 189, 29),
    ),
}


def parse_counts(printed):
    names = ("subjects", "recurrences", "terminal events")
    return tuple(int(re.search(rf"^{name} +(\d+)", printed, re.MULTILINE)[1]) for name in names)


@pytest.mark.parametrize("dataset", DATASET_CASES)
def test_init_and_check_accept_unmodified_public_files(tmp_path, capsys, dataset):
    data, sections, expected_counts = DATASET_CASES[dataset]
    data_path = tmp_path / "trial.csv"
    if dataset == "intensive care":
        INTENSIVE_CARE.to_csv(data_path, index=False)
    else:
        data_path = shutil.copy(locate_file(dataset), data_path.with_suffix(locate_file(dataset).suffix))
    assert run_cli("init", data_path) == 0
    analysis = data_path.with_suffix(".toml")
    assert not {"recurrent", "terminal", "happened", "holes"} & set(tomllib.loads(analysis.read_text("utf-8"))["data"])
    assert run_cli("check", analysis) == 2
    assert re.search(r"Codes are never guessed.*\n.*\(\d+ rows\)", capsys.readouterr().err)
    enable_template_options(analysis, {"data": data} | sections)
    assert run_cli("check", analysis) == 0
    assert parse_counts(capsys.readouterr().out) == expected_counts


def test_init_reads_cdisc_tables(tmp_path, capsys):
    (tmp_path / "adsl.csv").write_text(
        "USUBJID,ARM,TRTSDT,EOSDT,EOSDY,DTHDT\n"
        "a,A,01JAN2020,01MAR2020,61,01MAR2020\nb,B,05JAN2020,01APR2020,88,\nc,B,05JAN2020,09APR2020,96,09APR2020\n"
    )
    (tmp_path / "adae.csv").write_text(
        "USUBJID,AEDECOD,ASTDT,ASTDY,AENDT\n"
        "a,HF,10JAN2020,10,15JAN2020\nb,Rash,10JAN2020,6,\nb,HF,10FEB2020,37,12FEB2020\nc,HF,10MAY2020,127,\n"
    )
    assert run_cli("init", tmp_path / "adae.csv", "--subjects", tmp_path / "adsl.csv") == 0
    expected = {"id": "USUBJID", "time": "ASTDT", "end": "AENDT", "entry": "TRTSDT", "exit": "EOSDT"}
    analysis = tmp_path / "adae.toml"
    assert tomllib.loads(analysis.read_text("utf-8"))["data"] == {"file": "adae.csv", "subjects": "adsl.csv"} | expected
    data = {"time_unit": '"days"', "terminal": '"DTHDT"', "status": '"AEDECOD"', "recurrent": '"HF"'}
    enable_template_options(
        analysis,
        {"data": data | {"other_events": None, "after_exit": None}} | build_analysis_sections("ARM", '"A"', '"B"', "9"),
    )
    analysis.write_text(analysis.read_text("utf-8") + '[data.labels]\nARM = { A = "placebo" }\n', "utf-8")
    assert run_cli("check", analysis) == 0
    assert parse_counts(capsys.readouterr().out) == (3, 2, 2)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("id,admitted,discharged,status\n1,3,5,1\n1,9,,0", '\nend = "discharged"'),
        ("id,age_in,age_out,status\n1,50,55,1\n1,55,60,0", '\n# late_entry = "restart"'),
        ("id,time,status,weight\n1,5,1,6", '\n# weights = "weight"'),
    ],
)
def test_init_writes_options_for_episodes_late_entry_and_weights(tmp_path, text, line):
    (tmp_path / "a.csv").write_text(text)
    assert run_cli("init", tmp_path / "a.csv") == 0
    assert line in (tmp_path / "a.toml").read_text("utf-8")


def write_template(tmp_path, frame, *arguments):
    """Run `gapmed init` on `frame`, and return the analysis file's path, its text and its [data] table."""
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert run_cli("init", tmp_path / "a.csv", *arguments) == 0
    text = (tmp_path / "a.toml").read_text("utf-8")
    return tmp_path / "a.toml", text, tomllib.loads(text)["data"]


WIDE = pd.DataFrame(
    {
        "id": [1, 2, 3, 4],
        "arm": [0, 1, 0, 1],
        "rtime": [3, 9, 2, 6],
        "recur": [1, 0, 1, 0],
        "txtime": [4, None, None, 5],
        "futime": [8, 9, 7, 6],
        "death": [1, 0, 0, 1],
    }
)


def test_init_recognises_wide_rows_and_the_flag_of_a_time(tmp_path):
    path, text, data = write_template(tmp_path, WIDE)
    assert data == {"file": "a.csv", "id": "id", "exit": "futime"}
    assert 'missing = "impute"' not in text
    text = text.replace("# happened =", "happened =").replace("# intercurrent = ", "intercurrent = ")
    path.write_text(text.replace('switch = "?"', 'switch = "txtime"'), "utf-8")
    sections = {"data": {"recurrent": '"rtime"', "terminal": None}} | build_analysis_sections("arm", "0", "1", "5")
    enable_template_options(path, sections)
    (data,) = read_analysis(path).load_datasets(tmp_path)
    assert (data.recurrences.time.tolist(), data.died.sum()) == ([3, 2], 2)
    assert data.intercurrent["switch"][[0, 3]].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (WIDE.rename(columns={"rtime": "time", "futime": "lasttime"}), {}),
        (WIDE.rename(columns={"futime": "deathtime"}).assign(deathtime=[8, None, None, 6]), {}),
        (WIDE.rename(columns={"futime": "deathtime"}), {"exit": "deathtime"}),
        (WIDE[["id", "futime"]].assign(oi1=[1, 2, None, 3], oi2=[4, None, None, None]), {"exit": "futime"}),
        (pd.DataFrame({"id": 1, "time": [5, 2, 4, 1], "status": [1, 1, 1, 2]}), {}),
        (pd.DataFrame({"id": 1, "futime": 9, "day": [0, 3, 6]}), {}),
        (
            pd.DataFrame({"id": 1, "start": [0, 2], "stop": [2, 5], "from": ["x", "y"], "to": ["u", "v"]}),
            {"start": "start", "time": "stop"},
        ),
        (
            pd.DataFrame(
                {"id": 1, "start": [0, 2], "stop": [2, 5], "istate": ["well", "ill"], "event": ["ill", "dead"]}
            ),
            {"start": "start", "time": "stop", "from_state": "istate", "to_state": "event"},
        ),
    ],
)
def test_init_sets_only_the_columns_that_the_values_confirm(tmp_path, frame, expected):
    assert write_template(tmp_path, frame)[2] == {"file": "a.csv", "id": "id"} | expected


def test_init_writes_markers_filters_and_imputation(tmp_path):
    (tmp_path / "adlb.csv").write_text("id,ADT,ADY,PARAMCD,AVAL,ANL01FL\n1,01JAN2020,1,CD4,350,Y\n")
    _, text, data = write_template(
        tmp_path, WIDE.assign(bmi=[20, None, 25, 30]), "--measurements", tmp_path / "adlb.csv"
    )
    expected = {"measurement_time": "ADY", "measurement_name": "PARAMCD", "measurement_value": "AVAL"}
    assert data == {"file": "a.csv", "measurements": "adlb.csv", "id": "id", "exit": "futime"} | expected
    assert '# measurements_where = { ANL01FL = "Y" }' in text
    assert re.search(r"""\[fit]\n.*\n# missing = "impute" .*: 'bmi'\n""", text)
