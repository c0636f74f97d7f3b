import json
import subprocess
import sys
from dataclasses import replace

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data.measurements import Measurements
from gapmed_bayes.model.formulas import design_matrix, expressions
from gapmed_bayes.storage.fit_format import FORMAT_VERSION, decode_fit, encode_fit
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model, read_event_frame


@pytest.mark.slow
def test_load_fit_in_new_process_gives_same_results(fit, effects, tmp_path):
    fit.save(path := tmp_path / "fit.nc")
    script = (
        f"import gapmed_bayes as gm; f = gm.load_fit({str(path)!r}); e = f.effects('z', 0, 1, times=[1, 2, 3]);"
        "print(f.summary().to_csv(), e.summary().to_csv(), f.check(e).summary().to_csv(), sep='', end='')"
    )
    expected = fit.summary().to_csv() + effects.summary().to_csv() + fit.check(effects).summary().to_csv()
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == expected
    assert az.loo(az.from_netcdf(path)).elpd == az.loo(fit.idata).elpd


@pytest.mark.parametrize("name", ["types and causes", "time-varying", "strata", "cumulative", "gamma"])
@pytest.mark.parametrize("method", ["laplace", "ml"])
def test_save_round_trips_each_kind_of_fit(name, method, tmp_path):
    events = CASES[name].setting.simulate(500, seed=1)
    fit = fit_model(CASES[name].model, [events] * (2 if method == "laplace" else 1), method)
    fit.save(tmp_path / "fit.nc")
    loaded = gm.load_fit(tmp_path / "fit.nc")
    assert str(loaded) == str(fit)
    assert loaded.model == fit.model
    pd.testing.assert_frame_equal(
        *(source.effects("z", 0, 1, times=[1], carry_forward=True).summary() for source in (loaded, fit))
    )


def test_unused_columns_are_saved_only_on_request(trial, tmp_path):
    rows = trial.to_frame()
    fit = fit_model("z + x", read_event_frame(rows.assign(name="Private Person", site=pd.cut(rows.x, 2))))
    fit.save(tmp_path / "fit.nc", columns=["site"])
    assert b"Private Person" not in (tmp_path / "fit.nc").read_bytes()
    assert list(gm.load_fit(tmp_path / "fit.nc").events.to_frame())[4:] == ["x", "z", "site"]


def test_load_fit_rejects_newer_corrupt_and_unrelated_files(trial, tmp_path):
    fit_model("z", trial).save(path := tmp_path / "fit.nc")
    valid_bytes = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file["gapmed_bayes/exit"][0] += 1
    with pytest.raises(gm.DataError, match="damaged"):
        gm.load_fit(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(gm.DataError, match=r"format version 99.*Upgrade"):
        gm.load_fit(path)
    for content in (valid_bytes[: len(valid_bytes) // 2], b"", b"id,time\n"):
        path.write_bytes(content)
        with pytest.raises(gm.DataError, match="damaged or not a saved fit"):
            gm.load_fit(path)


@allow_fit_warning
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6])
def test_load_fit_reads_each_format_version(version, root):
    fit = gm.load_fit(root / f"tests/reference/fit_v{version}.nc")
    expected = json.loads((root / f"tests/reference/fit_v{version}.json").read_text())
    assert fit.summary().estimate.to_dict() == pytest.approx(expected["parameters"])
    assert fit.priors.prior.to_dict() == expected["priors"]
    assert fit.log_likelihood().sum("subject").mean().item() == pytest.approx(expected["log_likelihood"], abs=0.01)
    effects = fit.effects(**expected["request"]).summary().replace({"via": {"entry episode": "duration"}})
    as_saved = effects.groupby(list(effects.filter(["effect", "via", "cause", "time"])), sort=False).estimate.sum()
    assert as_saved.tolist() == pytest.approx(expected["effects"], abs=2e-3)


def list_key_paths(value):
    """Return the path of every key in a JSON value."""
    if isinstance(value, dict):
        return {(key, *path) for key, child in value.items() for path in list_key_paths(child) | {()}}
    if isinstance(value, list):
        return {path for child in value for path in list_key_paths(child)}
    return set()


def read_saved_keys(path):
    with h5py.File(path) as file:
        group = file["gapmed_bayes"]
        return set(group), list_key_paths(json.loads(group["about"][:].tobytes()))


FORMAT_5_KEYS = {("markers",), ("intercurrent",)}
FORMAT_6_KEYS = {("imputed",), ("fits", "options", "imputations")}


@pytest.mark.parametrize(
    ("version", "added_keys"), [(4, FORMAT_5_KEYS | FORMAT_6_KEYS), (5, FORMAT_6_KEYS), (6, set())]
)
def test_save_writes_the_keys_of_the_latest_format(version, added_keys, root, tmp_path):
    fixture = root / f"tests/reference/fit_v{version}.nc"
    gm.load_fit(fixture).save(tmp_path / "fit.nc")
    array_keys, metadata_keys = read_saved_keys(fixture)
    assert FORMAT_VERSION == 6
    assert read_saved_keys(tmp_path / "fit.nc") == (array_keys, metadata_keys | added_keys)


def test_save_round_trips_markers_intercurrent_events_and_dropout(root, tmp_path):
    """The second data set lacks a subject, as imputed sets do if their weights of 0 differ."""
    (posterior,) = decode_fit(root / "tests/reference/fit_v4.nc")
    data = posterior.data
    subject = np.repeat(np.arange(len(data)), 2)
    time = np.column_stack([np.zeros(len(data)), data.exit]).ravel()
    data = replace(
        data,
        markers={"cd4": Measurements(subject, time, np.sin(subject + time)), "a/b": Measurements(subject, time, time)},
        intercurrent={"switch": np.where(data.died, data.exit / 2, np.inf)},
        dropped_out=~data.died & (data.recurrence_counts > 0),
    )
    datasets = [data, data.select_subjects(np.arange(1, len(data)))]
    path = tmp_path / "fit.nc"
    path.write_bytes(encode_fit([replace(posterior, data=each) for each in datasets], []))
    for loaded, expected in zip(decode_fit(path), datasets, strict=True):
        assert loaded.data.has_same_events(expected)
        assert loaded.data.dropped_out.dtype == bool
    new_keys = {"dropped_out", "intercurrent_0", "marker_0_subject", "marker_0_time", "marker_1_value"}
    assert new_keys <= read_saved_keys(path)[0]


@pytest.mark.parametrize("change", [np.negative, np.flip], ids=["sign", "order"])
def test_load_fit_raises_when_design_matrix_changes(change, trial, tmp_path, monkeypatch):
    """Neither change moves the column's mean."""
    fit_model("z + center(x)", trial).save(tmp_path / "fit.nc")
    monkeypatch.setitem(expressions._STATEFUL_TRANSFORMS, "center", lambda x, _state: change(x - x.mean()))
    monkeypatch.setattr(design_matrix, "_validate_row_independence", lambda *_: None)
    with pytest.raises(gm.DataError, match=r"center\(x\) no longer have the values"):
        gm.load_fit(tmp_path / "fit.nc")
