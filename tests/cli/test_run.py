import contextlib
import io
import shutil
import signal
from types import SimpleNamespace

import docx
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.api import reporting
from gapmed_bayes.core import atomic_io
from tests.cli.helpers import ANALYSIS, run_cli, write_analysis
from tests.helpers import allow_fit_warning
from tests.reporting.helpers import BLANK_IMAGE


@pytest.fixture(scope="module")
def completed_run(trial, tmp_path_factory):
    """Return the output directory and printed text of one shared run. Tests must not modify the directory."""
    text = ANALYSIS.replace('"laplace"', '"nuts"').replace("cuts = [2]", "cuts = [2]\nacute = [inf]")
    text += "supplement = true\nrandomised = true"
    directory = write_analysis(tmp_path_factory.mktemp("run"), trial, text)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 0
    return SimpleNamespace(output_directory=directory / "out", printed=" ".join(stdout.getvalue().split()))


@pytest.fixture
def blank_figures(monkeypatch):
    """Skip drawing, for a run whose figures `completed_run` already draws."""
    monkeypatch.setattr(reporting, "render_images_and_pdf", lambda drawings: ([BLANK_IMAGE] * len(drawings), b"%PDF"))


def raise_interrupt(*_, **__):
    raise KeyboardInterrupt


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.slow
def test_run_prints_data_and_interpretation(completed_run):
    for phrase in (
        "subjects 400",
        "(NIE) through",
        "cannot separate a transient rise",
        "an acute decline that caused both events",
    ):
        assert phrase in completed_run.printed


@pytest.mark.slow
def test_run_writes_tables_figures_and_reports(completed_run):
    files = read_files(completed_run.output_directory)
    tables = {f"{name}.csv" for name in ("effects", "curves", "arms", "parameters", "checks", "sensitivity_cuts")}
    figures = {f"{name}.pdf" for name in ("effects", "survival", "diagram", "sensitivity", "sensitivity_cuts")}
    assert set(files) >= {*tables, *figures, "effects.png", "fit.nc", "report.html", "report.docx"}
    assert "events.pdf" not in files  # it shows single subjects
    page_count = sum(content.count(b"/Type /Page ") for name, content in files.items() if name.endswith(".pdf"))
    assert page_count == files["report.html"].count(b"<img") + files["supplement.html"].count(b"<img")


@pytest.mark.slow
def test_run_puts_plots_of_passed_checks_in_supplement(completed_run):
    files = read_files(completed_run.output_directory)
    caption = b"Deaths after a recurrence (pass)"
    assert b"Figure S1. " + caption in files["supplement.html"]
    assert caption not in files["report.html"]
    assert len(docx.Document(io.BytesIO(files["supplement.docx"])).inline_shapes) == files["supplement.html"].count(
        b"<img"
    )


@allow_fit_warning
@pytest.mark.slow
def test_run_gives_nie_with_zero_loading(completed_run):
    output_directory = completed_run.output_directory
    refit = gm.load_fit(output_directory / "fit.nc").effects("z", 0, 1, times=[1, 2]).zero_loading()
    table = pd.read_csv(output_directory / "effects_zero_loading.csv")
    pd.testing.assert_frame_equal(table, refit.summary(), check_dtype=False)
    assert refit.sentence in completed_run.printed
    assert refit.sentence in (output_directory / "report.html").read_text("utf-8")
    assert "a benefit of z = 1" in completed_run.printed


def test_run_draws_each_figure_once_and_no_passed_check(directory, monkeypatch):
    names = []

    def record_drawings(drawings):
        names.extend(drawing.name for drawing in drawings)
        return [BLANK_IMAGE] * len(drawings), b"%PDF"

    monkeypatch.setattr(reporting, "render_images_and_pdf", record_drawings)
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 0
    assert sorted(names) == sorted(path.stem for path in (directory / "out").glob("*.pdf"))
    assert "sensitivity" in names
    assert not [path for path in (directory / "out").iterdir() if "supplement" in path.name]


@allow_fit_warning
@pytest.mark.slow
def test_run_writes_same_tables_as_api(completed_run):
    output_directory = completed_run.output_directory
    effects = gm.load_fit(output_directory / "fit.nc").effects("z", 0, 1, times=[1, 2])
    pd.testing.assert_frame_equal(pd.read_csv(output_directory / "effects.csv"), effects.summary(), check_dtype=False)
    expected = effects.sensitivity("cuts", values=[2]).summary().lower.tolist()
    assert pd.read_csv(output_directory / "sensitivity_cuts.csv").lower.tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_run_removes_stale_files_only_if_it_succeeds(completed_run, directory):
    file, output_directory = directory / "analysis.toml", directory / "out"
    expected = read_files(shutil.copytree(completed_run.output_directory, output_directory))
    file.write_text(ANALYSIS.replace('"laplace"', '"ml"').replace("[0.1]", "[0.1, 99]"))
    assert run_cli("run", file, "--out", output_directory) == 2
    assert read_files(output_directory) == expected
    file.write_text(ANALYSIS.replace("cuts = [2]", ""))
    assert run_cli("run", file, "--out", output_directory) == 0
    assert not list(output_directory.glob("sensitivity_*"))
    assert not list(output_directory.glob("supplement*"))


@pytest.mark.slow
def test_run_reports_subgroups_levels_and_scales(directory):
    rows = pd.read_csv(directory / "trial.csv")
    rows.assign(z=rows.z * (1 + rows.id % 2), high=rows.x > 0.5).to_csv(directory / "trial.csv", index=False)
    effect_options = 'comparison = [2, 1]\nscale = ["survival", "rmst"]\nsubgroups = "high"\ntimes = 0.5'
    text = ANALYSIS.replace("comparison = 1\ntimes = [1, 2]", effect_options).replace("cuts = [2]", "")
    (directory / "analysis.toml").write_text(
        f"{text}randomised = true\ntimelines = true".replace("draws = 50", "draws = 10")
    )
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 0

    fit = gm.load_fit(directory / "out/fit.nc")
    all_effects, contrasts = (pd.read_csv(directory / f"out/{name}.csv") for name in ("all_effects", "contrasts"))
    assert len(all_effects) == 2 * 2 * 3 * 3
    assert all_effects.estimate[:3].tolist() == pd.read_csv(directory / "out/effects.csv").estimate.tolist()
    high, low = (fit.effects("z", 0, 1, times=[0.5], scale="rmst", subset={"high": high}) for high in (True, False))
    row_filter = "scale == 'rmst' and comparison == 1 and subgroup == 'high = True'"
    assert all_effects.query(row_filter).estimate.tolist() == pytest.approx(high.summary().estimate.tolist())
    contrast_rows = contrasts.query(f"{row_filter} and against_subgroup == 'high = False'")
    assert contrast_rows.lower.tolist() == pytest.approx(high.contrast(low).summary().lower.tolist())
    assert (directory / "out/forest_rmst.pdf").exists()
    assert (directory / "out/events.pdf").exists()
    page = (directory / "out/report.html").read_text("utf-8")
    assert "no interaction of z with high" in page
    assert "It was randomised" in page


@pytest.mark.parametrize(
    ("column", "expected_message"), [("x", "2 to 12 levels"), ("z", "the exposure"), ("xx", "Did you mean")]
)
def test_run_rejects_invalid_subgroups_before_fit(directory, capsys, column, expected_message):
    (directory / "analysis.toml").write_text(
        ANALYSIS.replace("[sensitivity]", f'subgroups = "{column}"\n[sensitivity]')
    )
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 2
    assert expected_message in capsys.readouterr().err
    assert not (directory / "out").exists()


def test_run_rejects_output_that_overwrites_input_before_fit(directory, capsys):
    expected = (directory / "trial.csv").rename(directory / "arms.csv").read_bytes()
    (directory / "analysis.toml").write_text(ANALYSIS.replace("trial.csv", "arms.csv"))
    assert run_cli("run", directory / "analysis.toml", "--out", directory) == 2
    printed = capsys.readouterr()
    assert "overwrite the input arms.csv" in printed.err.replace("'", "")
    assert printed.out == ""
    assert (directory / "arms.csv").read_bytes() == expected


@pytest.mark.usefixtures("blank_figures")
def test_run_leaves_no_temporary_fit_file_after_sigterm(directory, monkeypatch):
    write_bytes = atomic_io.write_bytes

    def write_and_terminate(path, content):
        write_bytes(path, content)
        if path.name == "fit.nc":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(atomic_io, "write_bytes", write_and_terminate)
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 130
    assert list((directory / "out").rglob("*.nc")) == []


@pytest.mark.usefixtures("blank_figures")
def test_run_keeps_the_fit_when_effects_are_interrupted(directory, monkeypatch):
    monkeypatch.setattr(gm.Fit, "effects", raise_interrupt)
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 130
    assert gm.load_fit(directory / "out/fit.nc").events.n_subjects > 0


def test_run_keeps_main_results_when_sensitivity_is_interrupted(directory, monkeypatch):
    monkeypatch.setattr(gm.Effects, "sensitivity", raise_interrupt)
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 130
    assert len(gm.load_fit(directory / "out/fit.nc").summary())
    assert "The lasting part" in (directory / "out/report.html").read_text("utf-8")


@pytest.mark.usefixtures("blank_figures")
def test_run_reports_failed_sensitivity_analysis_and_continues(directory, capsys):
    text = ANALYSIS.replace('"laplace"', '"ml"').replace("cuts = [2]", "confounding = [1e9]\nacute = [0, inf]")
    (directory / "analysis.toml").write_text(text)
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 0
    assert "Sensitivity to confounding failed" in capsys.readouterr().out
    assert set(pd.read_csv(directory / "out/sensitivity_acute.csv").acute) == {0, float("inf")}


@pytest.mark.usefixtures("blank_figures")
def test_run_splits_a_population_by_a_column_that_the_data_lack(directory, trial):
    trial.covariates.assign(region=["north", "south"] * 200).to_csv(directory / "population.csv")
    text = ANALYSIS.replace("times = [1, 2]", 'times = [1]\npopulation = "population.csv"\nsubgroups = ["region"]')
    write_analysis(directory, trial, text.replace("[sensitivity]\ncuts = [2]", ""))
    assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 0
    subgroups = pd.read_csv(directory / "out/all_effects.csv").subgroup
    assert set(subgroups) == {"all", "region = north", "region = south"}
