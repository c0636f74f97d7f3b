import contextlib
import copy
import random
import tomllib
from pathlib import Path

import pytest

import gapmed_bayes as gm
from gapmed_bayes.api.analysis import Analysis, validate_analysis
from gapmed_bayes.cli.config import read_analysis
from tests.cli.helpers import ANALYSIS
from tests.helpers import allow_fit_warning
from tests.public_data import require_dataset


@allow_fit_warning
@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("models/*.toml")), ids=lambda path: path.stem)
def test_example_analysis_file_validates_and_fits(path):
    analysis = read_analysis(path)
    if name := getattr(analysis.data, "dataset", None):
        require_dataset(name)
    (events, *_), (request, *_) = validate_analysis(analysis, path.parent)
    fit = gm.JointModel(**dict(analysis.model)).fit(events, method="laplace", draws=10, seed=1, progress=False)
    assert fit.effects(**request).summary().notna().all(axis=None)


@pytest.mark.slow
def test_validate_analysis_raises_only_data_or_model_errors_on_fuzzed_files(directory):
    rng, valid_table, valid_count = random.Random(1), tomllib.loads(ANALYSIS), 0
    fuzz_values = [
        0,
        -1,
        2,
        1e308,
        float("nan"),
        True,
        "",
        "z",
        "stop",
        "\0",
        [],
        [[]],
        [1, "a"],
        {},
        {"a": 1},
        {"formula": 1},
        10**30,
    ]
    keys = [
        "start",
        "gap",
        "exit",
        "entry",
        "subjects",
        "at",
        "subset",
        "population",
        "strata",
        "by_class",
        "periods",
        "mediator",
        "confounding",
        "dataset",
        "subgroups",
        "scale",
    ]
    for _ in range(700):
        table = section = copy.deepcopy(valid_table)
        while isinstance(section.get(key := rng.choice(list(section))), dict) and rng.random() < 0.9:
            section = section[key]
        section[rng.choice(keys) if rng.random() < 0.3 else key] = rng.choice(fuzz_values)
        with contextlib.suppress(gm.DataError, gm.ModelError):
            _, requests = validate_analysis(Analysis(**table), directory)
            valid_count += len(requests)
    assert valid_count > 10


def test_measurements_file_is_relative_to_the_analysis_file_and_is_an_input(tmp_path):
    (tmp_path / "trial.csv").write_text("id,stop,event\n1,2,switch\n1,3,death\n2,4,lost\n")
    (tmp_path / "labs.csv").write_text("id,day,CD4\n1,0,350\n1,1,280\n2,0,410\n")
    table = tomllib.loads(ANALYSIS)
    table["data"] |= {"measurements": "labs.csv", "measurement_time": "day", "markers": {"cd4": "CD4"}}
    table["data"] |= {"intercurrent": {"switch": "switch"}, "dropout": "lost"}
    analysis = Analysis(**table)
    (data,) = analysis.load_datasets(tmp_path)
    assert data.markers["cd4"].value.tolist() == [350, 280, 410]
    assert data.intercurrent["switch"][0] == 2
    assert data.dropped_out.tolist() == [False, True]
    assert tmp_path / "labs.csv" in analysis.list_input_paths(tmp_path)


def list_subsets(directory, subgroups):
    table = tomllib.loads(ANALYSIS)
    table["effects"]["subgroups"] = subgroups
    _, requests = validate_analysis(Analysis(**table), directory)
    return [request["subset"] for request in requests[1:]]


def test_subgroups_cut_a_column_into_the_subjects_on_each_side(directory, trial, fit):
    lower, upper = list_subsets(directory, [{"x": 0.5}])
    assert [repr(lower), repr(upper)] == ["{'x': ({'below': 0.5},)}", "{'x': ({'at_least': 0.5},)}"]
    options = {"times": [1], "progress": False}
    expected = fit.effects("z", 0, 1, population=trial.covariates.query("x >= 0.5"), **options)
    effects = fit.effects("z", 0, 1, subset={"x": {"at_least": 0.5}}, **options)
    assert effects.summary().equals(expected.summary())
    assert "in the subgroup x ≥ 0.5" in effects.describe()


@pytest.mark.parametrize(
    ("subgroups", "message"),
    [
        ("x", 'To cut it at a value, write subgroups = \\[{ "x" = '),
        ({"x": [0.5, 99]}, "No subject has x ≥ 99"),
        ([{"x": 0.2}, {"x": 0.5}], "'x' is listed twice"),
        ([3], "Expected a column's name"),
    ],
)
def test_subgroups_raises_on_invalid_cuts(directory, subgroups, message):
    with pytest.raises(gm.ModelError, match=message):
        list_subsets(directory, subgroups)
