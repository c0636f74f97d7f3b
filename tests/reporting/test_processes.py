"""What is printed, plotted and reported for a model with a marker, an intercurrent event and dropout."""

import contextlib
import html
import io
import json
import tomllib
from types import SimpleNamespace

import docx
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.api import reporting
from gapmed_bayes.api.analysis import Analysis
from gapmed_bayes.reporting import plots, tables
from gapmed_bayes.reporting.report.document import Image
from tests.cli.helpers import run_cli
from tests.helpers import allow_fit_warning

pytestmark = [allow_fit_warning, pytest.mark.slow]

HYPOTHETICAL_CLAUSE = "had there been no crossover and no withdrawal"
ANALYSIS = """
seed = 1
[data]
file = "trial.csv"
id = "id"
time = "stop"
status = "event"
recurrent = "recurrence"
terminal = "death"
censored = "censored"
intercurrent = { switch = "switch" }
dropout = "dropout"
measurements = "labs.csv"
measurement_time = "time"
markers = { w = "value" }
time_unit = "months"
labels = { recurrence = "stay", w = "<i>CD4</i>", switch = "crossover", dropout = "withdrawal" }
[model]
recurrent = { formula = "x + arm", cuts = [], classes = 1 }
terminal = { formula = "x + arm", cuts = [], mediator = "count" }
markers.w = { formula = "arm", knots = [9], history = "count" }
intercurrent.switch = { formula = "arm", cuts = [], history = "any" }
dropout = { formula = "arm * x", cuts = [], history = "none" }
[fit]
method = "laplace"
draws = 10
[effects]
exposure = "arm"
reference = "B"
comparison = "A"
times = [12]
[report]
all_checks = false
"""


def write_trial(directory):
    """Write a trial in which arm A, the first level, lowers the marker and is not at risk of the switch."""
    model = gm.JointModel(
        gm.Recurrent("z + x", cuts=[], classes=1),
        gm.Terminal("z + x", cuts=[], mediator="count"),
        exposure="z",
        markers={"w": gm.Marker("z", spacing=3, history="none")},
        intercurrent={"switch": gm.Intercurrent("1", cuts=[], history="any", arms=[0])},
        dropout=gm.Dropout("1", cuts=[], history="none"),
    )
    values = {"recurrent_rate": 0.1, "recurrent_coef": [-0.5, 0.3], "frailty_variance": 0.6, "delta1": 0.8}
    values |= {"terminal_rate": 0.04, "terminal_coef": [-0.7, 0.3], "mediator_coef": 0.15}
    values |= {"marker_effect_coef": [0.2, 0.6, 0, 0], "marker_coef": [0, -0.6], "marker_delta": 0.1}
    values |= {"marker_sd": 0.5, "marker_subject_sd": 0.2, "marker_autocorrelation": 0.6}
    values |= {"intercurrent_rate": 0.01, "intercurrent_delta": 0, "history_coef": 1.5}
    values |= {"intercurrent_effect_coef": [0, 0, 0, -0.3], "dropout_rate": 0.01, "dropout_delta": 0.5}
    covariates = {"z": stats.bernoulli(0.4), "x": stats.norm(), "w_at_entry": stats.norm()}
    events = gm.Setting(model, values, covariates, stats.uniform(15, 10)).simulate(300, seed=1)
    rows = events.to_frame()
    rows["arm"] = np.select([rows.z == 1, rows.id % 2 == 0], ["A", "B"], "C")
    rows.drop(columns=["z", "w_at_entry"]).to_csv(directory / "trial.csv", index=False)
    events.measurements.to_csv(directory / "labs.csv", index=False)
    (directory / "analysis.toml").write_text(ANALYSIS)
    return rows


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    """Return the results of one `gapmed run`, whose figures are blank."""
    directory = tmp_path_factory.mktemp("processes")
    rows = write_trial(directory)
    PIL.Image.new("L", (1, 1)).save(png := io.BytesIO(), "png")
    image = Image(png.getvalue(), 1.0)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as stdout:
        patch.setattr(reporting, "render_images_and_pdf", lambda drawings: ([image] * len(drawings), b"%PDF"))
        assert run_cli("run", directory / "analysis.toml", "--out", directory / "out") == 0
    fit = gm.load_fit(directory / "out/fit.nc")
    printed = " ".join(stdout.getvalue().split())
    effects = fit.effects("arm", "B", "A", times=[12], progress=False)
    return SimpleNamespace(directory=directory, rows=rows, printed=printed, fit=fit, effects=effects)


def find_missing(phrases, text):
    return [phrase for phrase in phrases if phrase not in text]


def test_summary_has_hazard_ratios_only_for_log_hazard_ratios(completed_run):
    table = completed_run.fit.summary().filter(regex=r"^\w+_coef", axis="index")
    in_marker_units = r"marker_(?:trend_|exposure_time_)?coef|intercurrent_effect_coef\[w,"
    expected = [*table.index[table.index.str.match(in_marker_units)], "intercurrent_coef[switch, arm[T.B]]"]
    assert sorted(table.index[table.hazard_ratio.isna()]) == sorted(expected)
    assert "intercurrent_effect_coef[w, switch, arm = B]" in expected
    assert "The reference arm is not at risk of crossover" in " ".join(str(completed_run.fit).split())
    assert completed_run.fit.idata["posterior"]["marker_coef"].attrs == {"description": "In the marker's units."}


def test_intercurrent_hazard_ratio_needs_both_arms_at_risk(completed_run):
    assert set(completed_run.effects.hazard_ratios().event) == {"recurrence", "death", "dropout"}
    assert "switch" not in set(completed_run.fit.exposure_curves().summary().event)
    curves = completed_run.fit.exposure_curves("arm", "C", "B").summary().set_index("event")
    expected = np.exp(completed_run.fit.summary().estimate["intercurrent_coef[switch, arm[T.B]]"])
    assert curves.estimate["switch"] == pytest.approx(expected)


def test_intercurrent_baseline_averages_the_arms_at_risk(completed_run):
    draws, subjects = completed_run.fit.idata["posterior"], completed_run.fit.events.covariates.query("arm != 'A'")
    means = [(subjects.arm == "B").mean(), subjects.w_at_entry.mean()]
    log_rates = draws["intercurrent_log_rate"].values[..., 0] + draws["intercurrent_coef"].values @ means
    baselines = completed_run.fit.baselines().summary().set_index("event")
    assert baselines.estimate["switch"] == pytest.approx(np.exp(np.median(log_rates)))


def test_text_names_each_mediator_and_prevented_event(completed_run):
    expected_phrases = [
        f"By 12 months, {HYPOTHETICAL_CLAUSE}, arm = A, compared with arm = B,",
        "Through stays and <i>CD4</i> (NIE)",
        "via stays and",
        "NIE via <i>CD4</i>",
        "measurement error understates its share",
    ]
    assert find_missing(expected_phrases, completed_run.printed) == []
    assert "holds <i>CD4</i> at its value at entry" in completed_run.effects.controlled_direct().attrs["description"]
    assert "stays and <i>CD4</i> follow exposure a" in completed_run.effects.curves().attrs["description"]
    attributes = completed_run.effects.model_free_total(randomised=True).attrs
    assert HYPOTHETICAL_CLAUSE not in attributes["description"]
    assert "need not agree" in attributes["warnings"][0]


def test_proportion_mediated_has_each_share(completed_run):
    table, draws = completed_run.effects.proportion_mediated().set_index("via"), completed_run.effects.draws
    assert table.index.tolist() == ["all", "recurrence", "w"]
    assert table.estimate["all"] == pytest.approx(np.median(draws.NIE / draws.TE))
    assert table.estimate["w"] == pytest.approx(np.median(draws.NIE_via.sel(via="w") / draws.TE))


def test_interaction_in_dropout_alone_still_warns(completed_run):
    request = completed_run.effects._effect_draws.request.replace(at={"x": 1})
    (warning,) = tables.list_interaction_warnings(
        completed_run.fit._first_posterior.design, request, completed_run.fit._labels
    )
    assert "no interaction of arm with x" in warning


def test_plots_label_markers_and_observed_curves(completed_run):
    labels, design = completed_run.fit._labels, completed_run.fit._first_posterior.design
    survival = plots.plot_survival(completed_run.effects._effect_draws, completed_run.fit._first_posterior.data, labels)
    assert HYPOTHETICAL_CLAUSE in " ".join(survival.get_suptitle().split())
    assert "need not match the curves" in survival.legends[0].get_texts()[-1].get_text()
    (ax,) = plots.plot_causal_diagram(design, "arm", True, labels).axes
    names = {text.get_position(): text.get_text() for text in ax.texts if text.get_text()}
    arrows = {(names[text.xyann], names[text.xy]) for text in ax.texts if hasattr(text, "xy")}
    assert arrows >= {("Stays", "<i>CD4</i>"), ("<i>CD4</i>", "Stays"), ("<i>CD4</i>", "Death")}


def test_report_describes_each_process_and_escapes_labels(completed_run):
    source = (completed_run.directory / "out/report.html").read_text()
    expected_phrases = [
        "Mediation through recurrent events and markers",
        "The model of <i>CD4</i>, in its own units",
        "a visit every 3 months for <i>CD4</i>",
        "between stays and <i>CD4</i> by Shapley values",
        "Visit times are ignorable",
        "the marker's share is understated",
        "at risk of it under arm = B or arm = C",
        "after crossover (arm = B)",
    ]
    assert find_missing(expected_phrases, html.unescape(source)) == []
    assert "<i>CD4" not in source


def test_report_counts_each_event_by_arm_with_its_strategy(completed_run):
    word_tables = docx.Document(completed_run.directory / "out/report.docx").tables
    (table,) = [each for each in word_tables if each.cell(0, 1).text == "Strategy"]
    cells = {row.cells[0].text: [cell.text for cell in row.cells[1:]] for row in table.rows}
    counts = pd.crosstab(completed_run.rows.event, completed_run.rows.arm)
    for label, event, strategy in [
        ("Death", "death", "None"),
        ("Crossover", "switch", "Hypothetical"),
        ("Withdrawal", "dropout", "Hypothetical"),
    ]:
        assert cells[label][0].startswith(strategy)
        assert [int(text.split()[0]) for text in cells[label][1:]] == counts.loc[event].tolist()
    assert cells["Any undeclared event"][0].startswith("Treatment policy")


def test_run_records_marker_files(completed_run):
    manifest = json.loads((completed_run.directory / "out/.gapmed-run.json").read_text())
    assert manifest.keys() >= {"markers.csv", "markers.pdf"}
    assert set(pd.read_csv(completed_run.directory / "out/markers.csv").marker) == {"w"}


def test_declared_processes_use_the_exposure_of_the_effects(completed_run):
    table = tomllib.loads(ANALYSIS)
    table["model"] = {name: table["model"][name] for name in ("recurrent", "terminal")}
    assert Analysis(**table).build_model(completed_run.fit.events).exposure == "arm"


def test_check_rejects_an_undeclared_marker(completed_run, capsys):
    path = completed_run.directory / "misspelt.toml"
    path.write_text(ANALYSIS.replace("markers.w =", "markers.v ="))
    assert run_cli("check", path) == 2
    assert "marker 'v'" in capsys.readouterr().err
