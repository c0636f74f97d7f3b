"""Plot functions, each of which returns its figure.

Artists hold the values of the data frames, and tick labels show them in display units.
"""

from gapmed_bayes.reporting.plots.diagnostics import plot_check, plot_sensitivity, plot_sensitivity_overview
from gapmed_bayes.reporting.plots.effects import plot_contrasts, plot_effect_forest, plot_effects, plot_survival
from gapmed_bayes.reporting.plots.hazards import (
    plot_baselines,
    plot_exposure_curves,
    plot_mediator_curves,
    plot_recurrence_curves,
    plot_site_effects,
)
from gapmed_bayes.reporting.plots.markers import plot_marker_curves
from gapmed_bayes.reporting.plots.studies import plot_power_curve, plot_study
from gapmed_bayes.reporting.plots.study_design import plot_causal_diagram, plot_follow_up
