"""The words of every output, for an observational exposure whose terminal event is not death."""

import html
import re
from dataclasses import replace

import docx
import pytest
from matplotlib.text import Text

import gapmed_bayes as gm
from gapmed_bayes.api import reporting
from gapmed_bayes.data.follow_up import DEATHS_AFTER_EXIT, Labels
from gapmed_bayes.diagnostics import suites
from gapmed_bayes.diagnostics.results import format_p_value
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting import plots
from gapmed_bayes.reporting.report import outline, rendering
from tests.diagnostics.helpers import PROCESS_SETTING
from tests.helpers import allow_fit_warning, fit_model
from tests.reporting.helpers import BLANK_IMAGE

pytestmark = allow_fit_warning

DEATH_WORDS = r"\b(surviv\w*|die[ds]?|dying|dead|deaths?|alive|live[ds]?|living|mortal\w*|benefits?)\b"
# A formula is quoted as the user would type it, with its parentheses.
JARGON = r"\b(aftermath|bends?)(?![a-z(])|No few subjects"
LABELS = Labels(
    columns={"z": "bipolar disorder", "x": "age"}, events={"recurrence": "admission", "death": "discontinuation"}
)


def label_events(events):
    return gm.Events(replace(events._data, labels=LABELS, time_unit="years", notes={DEATHS_AFTER_EXIT: 3}))


def list_figure_texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def render_all_texts(fit, effects, checks, analyses, other_effects, directory):
    """Return the text of the terminal output, of both formats of the report and supplement, and of every figure."""
    results = [effects, *other_effects, effects.zero_loading(), checks, *analyses]
    results += [fit.baselines(), fit.mediator_curves(), fit.exposure_curves()]
    texts = [effects.describe(), checks.format_brief(), *map(str, results), *(each._repr_html_() for each in results)]
    tables = [effects.summary(), effects.curves(), effects.recurrences(), effects.hazard_ratios()]
    texts += [table.attrs.get("description", "") for table in tables]

    context = reporting.build_report_context([effects, *other_effects], checks, None, None, timelines=True)
    for document in (reporting.build_report_document(context, analyses), outline.build_supplement(context)):
        images = dict.fromkeys(document.drawings, BLANK_IMAGE)
        page = rendering.render_html(document, images).decode()
        texts.append(html.unescape(re.sub(r"<img [^>]*>", "", page)))
        (directory / "report.docx").write_bytes(rendering.render_docx(document, images))
        texts += docx.Document(directory / "report.docx").element.xpath("//w:t/text()")
        texts += [text for drawing in document.drawings for text in list_figure_texts(drawing.draw())]
    return "\n".join(texts)


def find_phrases(pattern, text):
    return sorted({match[0] for match in re.finditer(rf".{{0,40}}(?:{pattern}).{{0,40}}", text, re.IGNORECASE)})


@pytest.mark.slow
def test_outputs_use_terminal_label_and_standard_terms(trial, tmp_path):
    fit = fit_model(gm.JointModel("z + x", time_varying=True, exposure="z"), label_events(trial), draws=25)
    effects = fit.effects("z", 0, 1, times=[1], progress=False)
    others = [fit.effects("z", 0, 1, times=[1], scale=scale, progress=False) for scale in ("rmst", "risk_ratio")]
    analyses = [effects.sensitivity("confounding", values=[0]), effects.sensitivity("acute", values=[0, float("inf")])]
    checks = fit.check(effects, progress=False)
    text = render_all_texts(fit, effects, checks, analyses, others, tmp_path)
    assert find_phrases(DEATH_WORDS, text) == []
    assert find_phrases(JARGON, text) == []
    assert "Difference in freedom from discontinuation (percentage points)" in text
    assert "mean time free of discontinuation (years)" in text
    assert "Covariates: age" in text
    assert checks["predicted freedom from discontinuation"] is checks["predicted survival"]


@pytest.mark.slow
def test_outputs_use_terminal_label_with_markers_and_dropout(tmp_path):
    events = label_events(PROCESS_SETTING.simulate(300, seed=1))
    fit = fit_model(PROCESS_SETTING.model, events, draws=10)
    effects = fit.effects("z", 0, 1, times=[12], progress=False)
    analyses = [effects.sensitivity("dropout", values=[2])]
    text = render_all_texts(fit, effects, fit.check(effects, progress=False), analyses, [], tmp_path)
    assert find_phrases(DEATH_WORDS, text) == []


def test_failed_checks_use_terminal_label(trial, monkeypatch):
    """At a false positive rate of 1 every statistical check fails, so that each shows its failure and its advice."""
    for module in ("predictive", "model_expansion", "total_effect"):
        monkeypatch.setattr(f"gapmed_bayes.diagnostics.{module}.FALSE_POSITIVE_RATE", 100.0)
    monkeypatch.setattr("gapmed_bayes.diagnostics.total_effect.MIN_RELATIVE_DIFFERENCE", 0)
    monkeypatch.setattr(suites, "_REPLICA_COUNT", 20)
    model = gm.JointModel("z + x", gm.Terminal("z", mediator="count"), time_varying=False)
    fit = fit_model(model, label_events(trial), draws=10)
    checks = fit.check(fit.effects("z", 0, 1, times=[1], progress=False), progress=False)
    assert len(checks.failed) >= 12
    assert find_phrases(DEATH_WORDS, "\n".join(f"{check.title}: {check.sentence}" for check in checks)) == []


@pytest.mark.parametrize(
    ("causes", "labels", "expected_survival", "expected_fatal"),
    [
        (("death",), {}, "survival", True),
        (("death",), {"death": "all-cause mortality"}, "survival", True),
        (("death",), {"death": "cardiovascular death"}, "freedom from cardiovascular death", True),
        (("death",), {"death": "death or discharge"}, "freedom from death or discharge", False),
        (("relapse",), {}, "freedom from relapse", False),
        (("cancer", "other"), {}, "survival", True),
        (("ae", "other"), {"ae": "toxicity", "other": "refusal"}, "freedom from toxicity or refusal", False),
    ],
)
def test_labels_say_survival_only_for_death_from_any_cause(causes, labels, expected_survival, expected_fatal):
    display_labels = DisplayLabels(data_labels=Labels(events=labels), causes=causes)
    assert (display_labels.survival, display_labels.is_fatal) == (expected_survival, expected_fatal)


def test_describe_says_benefit_only_for_randomised_exposure(count_fit):
    effects = count_fit.effects("z", 0, 1, times=[0.5], scale="risk_ratio", at={"high": 0}, progress=False)
    above = (effects.draws.NIE > 1).mean().item()
    assert 0.01 < above < 0.49 or 0.51 < above < 0.99
    neutral, treatment = (" ".join(effects.describe(randomised=value).split()) for value in (None, True))
    assert "benefit" not in neutral
    assert f"{above:.0%} for the indirect effect" in neutral
    assert "Values below 1 indicate a benefit of z = 1" in treatment
    assert f"{1 - above:.0%} for the indirect effect" in treatment
    with pytest.raises(gm.ModelError, match="randomised must be True, False or None; got 'yes'"):
        effects.describe(randomised="yes")


def test_causal_diagram_lists_model_covariates(count_fit):
    labels = DisplayLabels(data_labels=Labels(columns={"high": "high risk"}))
    figure = plots.plot_causal_diagram(count_fit._first_posterior.design, "z", False, labels)
    assert "Covariates: high risk" in list_figure_texts(figure)  # the data also have x, which the model omits


@pytest.mark.parametrize(
    ("p", "expected"), [(1, "p > 0.99"), (0.234, "p = 0.23"), (0.0042, "p = 0.004"), (3e-9, "p < 0.001")]
)
def test_format_p_value_follows_journal_convention(p, expected):
    assert format_p_value(p) == expected
