"""The definition of the model, with each subject's frailty as a variable. Both kernels are tested against it.

Each log hazard is a sum of terms, which `model/terms/` defines:

             baseline     covariates  frailty            mediator          time-varying
recurrence:  log r0k(g) + β·x       + ν                                  + a(t) + c(m) + z·βz(t, m)
death:       log λ0(t)  + η·x       + δ1·ν + δ2·ν·m(t) + η_m·f(history)  + z·ηz(t)

Markers and intercurrent events add their states to each. `model/marker.py` has the formula of a marker's visits.
"""

from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor.tensor as pt

from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.likelihood.intervals import build_nodes
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.marker import MarkerModel
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals
from gapmed_bayes.model.terms.term import Points, Variables


def build_log_likelihoods(model: ResolvedModel, data: FollowUp, variables: Variables) -> Any:
    """Return each subject's log-likelihood given the parameters and frailties, as a tensor."""
    design = model.design
    covariate_intervals = build_covariate_intervals(design, data)
    matrix = design.build_matrix(covariate_intervals.table)
    spans = model.priors.compute_panel_spans(quadrature_level=1)
    log_likelihoods = pt.zeros(len(data))
    for hazard in design.hazards:
        hazard_data = design.select_data(hazard, data, covariate_intervals, matrix)
        points, duration, events = build_nodes(hazard, hazard_data, spans)
        log_hazard = sum(term.compute_log_hazard(points, variables) for term in design.list_terms(hazard))
        log_likelihoods = log_likelihoods[points.subject].inc(events * log_hazard - duration * pt.exp(log_hazard))
    for index, marker in enumerate(design.markers):
        points = marker.find_visits(design.select_data(marker, data, covariate_intervals, matrix))
        log_densities = _build_visit_log_densities(marker, points, variables, variables.marker_intercepts[index])
        log_likelihoods = log_likelihoods[points.subject].inc(log_densities)
    return log_likelihoods


def _build_visit_log_densities(marker: MarkerModel, points: Points, variables: Variables, intercepts: Any) -> Any:
    """Return the log density of each visit's value. `intercepts` has each subject's b over its SD."""
    log_sd, subject_sd, log_decay, spacing_power = (variables.parameter_vector[index] for index in marker.parameters)
    measurements = points.data.follow_up.markers[marker.name]
    change, previous_change = measurements.change[measurements.visits], measurements.change[measurements.visits - 1]
    linear_predictor = sum(term.compute_log_hazard(points, variables) for term in marker.terms)

    unit_rho = pt.exp(-pt.exp(log_decay))
    rho = pt.exp(-pt.exp(log_decay) * (measurements.spacings / marker.spacing) ** spacing_power)
    gain = (1 - rho) / (1 - unit_rho)
    mean = rho * previous_change + gain * (linear_predictor + subject_sd * intercepts[points.subject])
    sd = pt.exp(log_sd) * pt.sqrt((1 - rho**2) / (1 - unit_rho**2))
    return pm.logp(pm.Normal.dist(mean, sd), change)


def declare_random_effects(design: Design, parameter_vector: Any) -> Any:
    """Declare and return the standardised random effects, as (2 + markers, subjects).

    They are ν, the second of correlated frailties, and each marker's intercept. A frailty that the model lacks is 0.
    """
    first = second = pt.zeros(len(pm.modelcontext(None).coords["subject"]))
    if design.family.make_distribution is not None:
        scale, *shapes = (parameter_vector[index] for index in design.frailty.parameter_indices)
        first = _declare_standardised_frailty(design.family.make_distribution, scale, *shapes)
        pm.Deterministic("frailty", scale * first, dims="subject")
    if len(design.find_parameter_indices("own_loading")):
        second = pm.Normal("own_frailty", dims="subject")
    frailties = pt.stack([first, second])
    if not design.markers:
        return frailties
    return pt.concatenate([frailties, pm.Normal("marker_intercept", dims=("marker", "subject"))])


def _declare_standardised_frailty(distribution: Callable[..., Any], *parameters: Any) -> Any:
    def make_distribution(*arguments: Any) -> Any:
        *parameters, size = arguments
        return distribution(pm, size, *parameters)

    return pm.CustomDist("standardised_frailty", *parameters, dist=make_distribution, dims="subject")
