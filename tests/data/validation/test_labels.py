"""Labels from files and from the user."""

import pandas as pd
import pyreadstat
import pytest
import rdata

import gapmed_bayes as gm
from tests.data.helpers import STATUS_OPTIONS
from tests.helpers import read_event_frame
from tests.public_data import load_dataset

TRIAL_ROWS = pd.DataFrame({"id": [1, 2, 3], "t": [4, 5, 6], "s": [1, 2, 0], "trt": [0, 1, 1], "stage": [1, 2, 3]})


def read_labels(source, labels=None):
    return gm.read_events(source, **STATUS_OPTIONS, labels=labels)._data.labels


def test_read_events_rejects_label_equal_to_another_level(trial):
    with pytest.raises(gm.ModelError, match=r"0 as '1', 1 as '1'|1 as '1', 0 as '1'"):
        read_event_frame(trial.to_frame(), labels={"z": {0: "1"}})


@pytest.mark.parametrize("dtype", [int, float, bool, "category"])
@pytest.mark.parametrize("level", [1, 1.0, "1", True, "true"])
def test_labels_match_level_in_any_representation(dtype, level):
    rows = TRIAL_ROWS.astype({"trt": dtype})
    labels = read_labels(rows, {"TRT": {"label": "treatment", level: "drug"}, "recurrence": "stay", "stage": "TNM"})
    assert [labels.get_level_label("trt", value) for value in rows.trt] == [None, "drug", "drug"]
    assert (labels.columns, labels.events) == ({"trt": "treatment", "stage": "TNM"}, {"recurrence": "stay"})


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"stge": "TNM"}, "labels: Unknown covariate or event 'stge'. Did you mean 'stage'"),
        ({"recurence": "stay"}, "Did you mean 'recurrence'"),
        ({"trt": {2: "drug"}}, "Unknown level of 'trt' 2. The choices are: 0, 1"),
        ({"trt": {0: "drug", 1: "drug"}}, "one distinct label"),
        ({"death": {1: "dead"}}, "has no levels"),
        ({"trt": " "}, "empty"),
    ],
)
def test_read_events_rejects_invalid_labels(labels, message):
    with pytest.raises(gm.ModelError, match=message):
        read_labels(TRIAL_ROWS, labels)


@pytest.mark.parametrize(("suffix", "write"), [(".dta", pyreadstat.write_dta), (".sav", pyreadstat.write_sav)])
def test_user_labels_override_file_labels(tmp_path, suffix, write):
    values = {"trt": {0: "Placebo", 1: "Drug"}, "stage": {1: "early"}}
    write(
        TRIAL_ROWS,
        path := tmp_path / f"a{suffix}",
        column_labels={"trt": "Arm", "t": "Day"},
        variable_value_labels=values,
    )
    labels = read_labels(path)
    assert (labels.columns, labels.levels) == ({"trt": "Arm"}, {"stage": {"1": "early"}})
    labels = read_labels(path, {"trt": {"label": "treatment", 1: "aspirin", "Placebo": "dummy"}})
    assert (labels.get_column_label("trt"), labels.levels["trt"]) == (
        "treatment",
        {"Drug": "aspirin", "Placebo": "dummy"},
    )


def test_read_events_reads_sas_column_labels(tmp_path):
    pyreadstat.write_xport(TRIAL_ROWS, path := tmp_path / "a.xpt", column_labels={"trt": "Planned Treatment"})
    assert read_labels(path).columns == {"trt": "Planned Treatment"}


def test_bundled_dataset_has_labels():
    labels = load_dataset("hfaction")._data.labels
    assert (labels.get_level_label("trt_ab", 1), labels.get_event_label("recurrence")) == (
        "exercise training",
        "hospitalisation",
    )


def test_read_events_reads_r_column_labels(tmp_path):
    stored = rdata.conversion.convert_python_to_r_data(TRIAL_ROWS)
    # A pairlist is how R holds attributes, and how it holds a workspace.
    label = rdata.conversion.convert_python_to_r_data({"label": "Arm"}, file_type="rda").object
    stored.object.value[3].attributes, stored.object.value[3].info.attributes = label, True
    rdata.unparser.unparse_file(path := tmp_path / "a.rds", stored)
    assert read_labels(path).columns == {"trt": "Arm"}
