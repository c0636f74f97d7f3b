import pandas as pd
import pytest

TIMES = [1, 2]


def test_effects_plot_matches_summary_at_and_between_requested_times(count_fit, count_effects):
    ax = count_effects.plot().axes[1]
    curve = pd.Series(ax.lines[0].get_ydata(), ax.lines[0].get_xdata())
    assert len(curve) >= 25
    assert curve[[0, *TIMES]].tolist() == pytest.approx([0, *count_effects.summary().query("effect == 'NIE'").estimate])
    nie_at_half_year = count_fit.effects("z", 0, 1, times=[0.5]).summary().query("effect == 'NIE'").estimate.item()
    assert curve[0.5] == pytest.approx(nie_at_half_year, abs=0.001)
    assert ax.get_xlabel() == "Time (years)"
    assert ax.yaxis.get_major_formatter()(0.05) == "5"


def test_plot_curves_shows_at_risk_counts_and_steps_by_arm(events, count_effects, count_fit):
    subjects = events.to_frame().groupby("id").last()
    ax, at_risk = count_effects.plot_curves().axes
    counts = {text.get_position(): int(text.get_text()) for text in at_risk.texts}
    assert counts == {(time, arm): ((subjects.z == arm) & (subjects.stop >= time)).sum() for time, arm in counts}
    assert len(counts) == 10
    # Nobody is censored before time 2, so the steps end at the fraction alive.
    ends = [line.get_ydata()[-1] for line in ax.lines if line.get_drawstyle() == "steps-post"]
    assert ends == pytest.approx((subjects.stop > 2).groupby(subjects.z).mean().tolist())
