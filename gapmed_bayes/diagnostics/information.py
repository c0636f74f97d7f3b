"""Checks of whether the data or the priors determine the results."""

import numpy as np
import pandas as pd
import xarray as xr

from gapmed_bayes.core.errors import format_truncated_list
from gapmed_bayes.core.formatting import SCALES, format_time_point
from gapmed_bayes.diagnostics.results import CheckResult, PlotSpec, make_result, make_skipped_result
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.parameters import ZERO
from gapmed_bayes.model.priors.joint_prior import get_parameter_bounds
from gapmed_bayes.model.resolved_model import find_default_exposure
from gapmed_bayes.model.term_labels import format_parameter, format_term
from gapmed_bayes.model.terms.time_varying import SHRINKAGE_GROUPS

# Thresholds for a note: the prior's fraction of a parameter's precision, and an effect's shift in its posterior SDs.
_MAX_PRIOR_FRACTION, _NOTABLE_SHIFT = 0.25, 0.15
# The mean of a normal that is truncated at its mode lies this many of its SDs from the bound.
_TRUNCATED_MEAN_DISTANCE = 1.32
_MERGE_LEVEL = "Merge that level with another, unless it is an arm that you compare."
_REMOVE_INTERACTION = "Take that interaction out of the formula, or report its effect as a bound only."
_REPORT_BOUND = "Report that effect as a bound only."


def check_events_in_every_level(posterior: Posterior) -> CheckResult:
    """Check that there are events in each level of each factor, and in each cell of the factors that interact."""
    design, intervals, rows = posterior.design, posterior.covariate_intervals, []
    exposure = design.spec.exposure or find_default_exposure(design.spec, intervals)
    for hazard in design.hazards:
        event_rows = intervals.find_rows(*hazard.find_events(posterior.data))
        is_at_risk = np.isin(intervals.subject, hazard.build_risk_intervals(posterior.data).subject) | (not hazard.arms)
        for names in _list_crossed_factors(design, hazard, intervals.table):
            cells = intervals.table.groupby(list(names), observed=True)
            cell_indices = cells.ngroup().to_numpy()
            counts = np.bincount(cell_indices[event_rows], minlength=cells.ngroups)
            cells_at_risk = np.unique(cell_indices[is_at_risk])
            can_merge = len(names) == 1 and cells.ngroups > 2 and exposure not in names
            cell_levels = cells.size().index.to_frame().to_numpy(object)
            for levels, count in zip(cell_levels[cells_at_risk], counts[cells_at_risk], strict=True):
                label = " and ".join(f"{name} = {level}" for name, level in zip(names, levels, strict=True))
                remedy = _REMOVE_INTERACTION if len(names) > 1 else _MERGE_LEVEL if can_merge else _REPORT_BOUND
                rows.append({"event": hazard.event, "level": label, "events": count, "remedy": remedy})
    if not rows:
        return make_skipped_result("events in every level", "The model has no factors.")
    table = pd.DataFrame(rows)
    empty = table[table.events == 0]
    empty_events = empty.event.map(DisplayLabels.from_data(posterior.data).format_event).astype(str)
    return make_result(
        "events in every level",
        empty.empty,
        "Every level of every factor has events.",
        f"There is no {format_truncated_list(empty_events + ' with ' + empty.level)}, "
        "so the prior determines the size of that effect.",
        next(iter(empty.remedy), ""),
        table.drop(columns="remedy"),
        PlotSpec(
            pd.DataFrame({"x": table.level, "y": table.events, "panel": table.event}), "", "Number of events", "dots", 0
        ),
        # The effects prevent intercurrent events and dropout, so they hardly depend on those hazards' coefficients.
        failure_verdict="note" if empty.event.isin([each.event for each in design.intercurrent]).all() else "fail",
    )


def _list_crossed_factors(design: Design, hazard: Hazard, table: pd.DataFrame) -> list[tuple[str, ...]]:
    """Return each of the hazard's factors and two-valued columns, and then each set of them that shares a term."""
    factors = {name for coding in design.encodings for name in coding.factors}
    discrete = [
        name
        for name in design.list_source_columns(hazard)
        if name in factors or table[name].isin([table[name].min(), table[name].max()]).all()
    ]
    in_hazard = design.coefficients[hazard.covariates.set_index[0, 0]] != ZERO
    terms = [design.source_columns[column] for column in np.array(design.names)[in_hazard]]
    crossed = [tuple(name for name in discrete if name in term) for term in terms if term <= set(discrete)]
    return list(dict.fromkeys([*((name,) for name in discrete), *filter(None, crossed)]))


def check_identification(posterior: Posterior) -> CheckResult:
    """Check that the data, and not the priors, separate the mediator's coefficients from the frailty's loading.

    Recurrences can predict death by causing it or by revealing frailty. The decomposition depends on separating these.
    """
    if posterior.options.method == "ml":
        return make_skipped_result("identification", "Maximum likelihood has no prior to weigh the data against.")
    priors, design = posterior.model.priors, posterior.design
    mediators, loadings = (
        np.intersect1d(design.find_parameter_indices(group), priors.free_indices)
        for group in ("mediator_coef", "loading")
    )
    if not len(mediators) or not len(loadings):
        return make_skipped_result("identification", "The model does not estimate both a mediator and a loading.")
    indices = np.r_[mediators, loadings]
    if np.isin(indices, _list_custom_priors(posterior)).any():
        return make_skipped_result(
            "identification", "The priors of the mediator or the loading were set in your own model."
        )
    prior = prior_draws.sample_prior(posterior.model, 4000, np.random.default_rng(0))
    draws, prior = (priors.to_prior_parameters(each)[:, indices] for each in (posterior.draws, prior))
    sd_ratio = draws.std(axis=0) / prior.std(axis=0)
    width_ratio = _compute_central_width(draws) / _compute_central_width(prior)
    first_mediator, first_loading = 0, len(mediators)  # columns of `draws`
    table = pd.DataFrame(
        {
            "parameter": [str(design.parameters[index]) for index in indices],
            "prior_sd": prior.std(axis=0),
            "posterior_sd": draws.std(axis=0),
            "prior_share": np.maximum(sd_ratio, width_ratio) ** 2,
            "correlation_with_loading": np.corrcoef(draws.T)[first_loading],
        }
    )
    worst = table.loc[table.prior_share.idxmax()]
    stride = max(1, len(draws) // 1000)
    points = pd.DataFrame({"x": draws[::stride, first_loading], "y": draws[::stride, first_mediator]})
    labels = DisplayLabels.from_data(posterior.data)
    y_label = f"Log hazard ratio: {format_term(str(design.parameters[mediators[0]]), labels)}"
    return make_result(
        "identification",
        worst.prior_share <= _MAX_PRIOR_FRACTION,
        f"The data identify the effect of {labels.recurrences} separately from the frailty: priors supply at most "
        f"{worst.prior_share:.0%} of the posterior precision.",
        f"The effect of {labels.recurrences} is weakly identified separately from the frailty: the prior supplies "
        f"{min(worst.prior_share, 1):.0%} of the posterior precision of the "
        f"{format_parameter(worst.parameter, labels)}.",
        "Report the sensitivity to confounding beside the NIE.",
        table,
        PlotSpec(points, f"Loading on {labels.death} (per unit of the frailty's scale)", y_label, "dots"),
        failure_verdict="note",
    )


def _compute_central_width(draws: np.ndarray) -> np.ndarray:
    """Return the width of each column's central 68% interval, which is two SDs of a normal.

    The SD of a heavy-tailed prior does not measure its concentration.
    """
    return np.ptp(np.quantile(draws, [0.16, 0.84], axis=0), axis=0)


def _list_custom_priors(posterior: Posterior) -> list[int]:
    """Return the indices of the parameters whose priors a custom PyMC model sets."""
    return list(posterior.custom_model.priors) if posterior.custom_model else []


def _list_active_bounds(posterior: Posterior) -> list[str]:
    """Return the priors' bounds at which the draws concentrate. More weight on a prior does not move its bound."""
    priors, active_bounds = posterior.model.priors, []
    prior_parameters = priors.to_prior_parameters(posterior.draws)
    for index in np.setdiff1d(priors.free_indices, _list_custom_priors(posterior)).astype(int):
        name, draws = priors.names[index], prior_parameters[:, index]
        for bound in set(priors.priors[index].get_support()) - set(get_parameter_bounds(name.group)):
            if abs(draws.mean() - bound) < _TRUNCATED_MEAN_DISTANCE * draws.std():
                active_bounds.append(f"{name} at {bound:g}")
    return active_bounds


def check_prior_sensitivity(posterior: Posterior, effects: EffectDraws) -> CheckResult:
    """Check how far each group of priors shifts the effects' means if its weight is doubled.

    Raising a prior to a power α shifts a mean by its covariance with the log prior, for each unit of log α.
    """
    log_priors = pd.DataFrame(prior_draws.compute_log_densities(posterior.model, posterior.draws)).T
    custom_groups = {posterior.model.priors.names[index].group for index in _list_custom_priors(posterior)}
    log_priors = log_priors.drop(index=list(custom_groups), errors="ignore")
    if posterior.options.method == "ml":
        log_priors = log_priors[log_priors.index.isin(SHRINKAGE_GROUPS)]
    if log_priors.empty:
        return make_skipped_result("prior sensitivity", "Maximum likelihood uses no priors in this model.")
    draws = effects.draws[["NIE", "NDE"]].to_dataarray("effect").isel(chain=slice(len(posterior.parameter_vectors)))
    draws = draws.stack(sample=["chain", "draw"]).drop_vars(["sample", "chain", "draw"])
    log_prior = xr.DataArray(log_priors.to_numpy(), {"prior": list(log_priors.index)}, ["prior", "sample"])
    # A ratio's estimate is a mean of logs, and a small change in that is a relative change in the ratio.
    is_ratio = effects.request.scale == "risk_ratio"
    draws = xr.ufuncs.log(draws) if is_ratio else draws
    unit = np.exp(draws.mean("sample")) if is_ratio else 1
    shift = np.log(2) * xr.cov(draws, log_prior, "sample")
    shifts = xr.Dataset({"shift": unit * shift, "sd": unit * draws.std("sample")})
    table = shifts.to_dataframe().reset_index().query("sd > 1e-9").reset_index(drop=True)
    if table.empty:
        return make_skipped_result("prior sensitivity", "The effects are exactly 0.")
    table["shift_in_sds"] = table["shift"] / table.pop("sd")

    largest = table.loc[table.shift_in_sds.abs().groupby(table.effect, sort=False).idxmax()]
    labels = DisplayLabels.from_data(posterior.data)
    if "cause" in table:
        largest["effect"] += [f" on {labels.format_cause(cause)}" for cause in largest.cause]
    scale, time_unit = SCALES[effects.request.scale], posterior.data.time_unit
    shift_texts = [
        f"the {row.effect} at {format_time_point(row.time, time_unit)} by "
        + f"{scale.factor * row.shift:+.2g} {scale.get_unit(time_unit)}".strip()
        + f" ({abs(row.shift_in_sds):.0%} of its posterior SD; prior on the {format_parameter(row.prior, labels)})"
        for row in largest.itertuples()
    ]
    summary_text = (
        f"Doubling the weight of one prior shifts {', and '.join(shift_texts)}. No other prior has more influence."
    )
    bounds = [] if posterior.options.method == "ml" else _list_active_bounds(posterior)
    if bounds:
        summary_text += (
            " The posterior concentrates at a bound of the prior, which therefore influences the effects: "
            f"{format_truncated_list(bounds)}."
        )
    if posterior.custom_model:
        summary_text += " Priors that were set in your own model are not assessed."
    last_rows = table[table.time == table.time.max()]
    panels = last_rows.effect + ": " + last_rows.cause if "cause" in last_rows else last_rows.effect
    points = pd.DataFrame({"x": last_rows.prior, "y": last_rows["shift"], "panel": panels})
    axis_scale = None if is_ratio else effects.request.scale
    return make_result(
        "prior sensitivity",
        largest.shift_in_sds.abs().max() <= _NOTABLE_SHIFT and not bounds,
        f"The effects are insensitive to the weight of the priors. {summary_text}",
        f"The priors have some influence on the effects. {summary_text}",
        "Report that beside the effects.",
        table,
        PlotSpec(points, "", "Shift under twice the prior's weight", "dots", 0, scale=axis_scale),
        failure_verdict="note",
    )
