import html
import re

import pytest

import gapmed_bayes as gm
from gapmed_bayes.api import reporting
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting import plots
from gapmed_bayes.reporting.report import methods
from gapmed_bayes.reporting.report.document import Paragraph, Table
from gapmed_bayes.reporting.report.model import build_model_section
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model
from tests.public_data import simulate_intensive_care

READ_OPTIONS = {"id": "id", "start": "t.start", "time": "t.stop", "recurrent": "del", "holes": "episodes"}
READ_OPTIONS |= {"index_event": "drop", "index_window": 0.01, "end_window": 0.01, "deaths_at_end": "censor"}


def test_methods_section_describes_fitted_model(trial):
    model = gm.JointModel(gm.Recurrent("z", clock="total", cuts=3), gm.Terminal("z * x", mediator="any", cuts=3))
    fit = fit_model(model.replace(frailty="gamma"), [trial, trial], draws=10)
    effects = fit.effects("z", 0, 1, times=[0.2], decomposition="total_direct")
    *paragraphs, _, references = methods.build_methods_section(
        reporting.build_report_context([effects], fit.checks, "", None)
    )
    text = " ".join(paragraph.text for paragraph in paragraphs if isinstance(paragraph, Paragraph))
    expected_phrases = [
        "recurrence was a function of the time since entry, and depended on z.",
        "depended on z and x, with the interaction of z with x",
        "whether there had been any recurrence",
        "with 3 pieces each",
        "gamma-distributed",
        "each of 2 imputed data sets",
        "total natural direct effect",
    ]
    assert [phrase for phrase in expected_phrases if phrase not in text] == []
    assert not re.search("No-U-Turn|smoothing|lasting|sensitivity", text)
    assert [entry.split()[0] for entry in references.items] == ["Niu,", "ICH", "Lee"]


@allow_fit_warning
def test_report_assumes_randomisation_only_for_bundled_treatment(hfaction):
    fit = fit_model(gm.JointModel("trt_ab + age60", gm.Terminal("trt_ab", mediator=None)), hfaction, draws=10)
    for exposure, randomised in (("trt_ab", True), ("age60", False)):
        context = reporting.build_report_context([fit.effects(exposure, 0, 1, times=[1])], fit.checks, "", None)
        assert context.randomised == randomised
        (ax,) = plots.plot_causal_diagram(context.design, exposure, randomised, DisplayLabels()).axes
        exposure_box = ax.texts[0].get_position()
        assert any(getattr(text, "xy", None) == exposure_box for text in ax.texts) != randomised


@allow_fit_warning
@pytest.mark.slow
def test_report_describes_discharge_without_death_or_benefit_wording(tmp_path):
    rows, counts = simulate_intensive_care()
    events = gm.read_events(rows, **READ_OPTIONS, terminal={"death": "death", "discharge": "discharge"})
    hazard = gm.Terminal("treatment", mediator="in_episode")
    fit = fit_model(gm.JointModel("treatment", {"death": hazard, "discharge": hazard}), events, draws=15)
    effects = fit.effects("treatment", 0, 1, times=[14], scale="cumulative_incidence")
    with pytest.raises(gm.ModelError, match="probability_positive"):
        effects.probability_of_benefit()
    fit.report(tmp_path / "report.html", effects, checks=fit.checks)
    page = html.unescape((tmp_path / "report.html").read_text("utf-8"))

    probabilities = effects.probability_positive().query("effect == 'TE' and cause == 'discharge'").probability
    assert f"probability of an increase is {probabilities.item():.0%} for the total effect" in page
    assert "benefit" not in page
    assert "death from d" not in page
    assert "Freedom from death or discharge" in page
    rmst_text = " ".join(str(fit.effects("treatment", 0, 1, times=[14], scale="rmst")).split())
    assert re.search("(raises|lowers) the mean time free of death or discharge", rmst_text)
    assert f"We did not count {counts['at_entry']} index events up to time 0.01" in page
    assert f"We censored {counts['at_end']} subjects" in page
    post_entry_count = rows.query("`del` == 1 and `t.stop` > 0.011").id.nunique()
    row = page.partition("Subjects with any recurrence that began after entry")[2].partition("</tr>")[0]
    assert f"{post_entry_count} ({post_entry_count / 300:.1%})" in row


def test_report_qualifies_hazard_ratio_only_for_hazard_with_curves():
    events = CASES["types and causes"].setting.simulate(300, seed=1)
    first, second = events._data.causes
    hazards = {first: gm.Terminal("z", mediator="count + aftermath(0.5)"), second: gm.Terminal("z", mediator="count")}
    fit = fit_model(gm.JointModel("z", hazards), events)
    context = reporting.build_report_context([fit.effects("z", 0, 1, times=[1])], fit.checks, "", None)
    tables = [block for block in build_model_section(context) if isinstance(block, Table)]
    assert sum(cell.endswith("after the last") for table in tables for row in table.rows for cell in row) == 1
