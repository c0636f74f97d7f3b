"""Narrative text that describes the effects."""

import math
from collections.abc import Iterable

import pandas as pd

from gapmed_bayes.core.formatting import SCALES, format_probability
from gapmed_bayes.data.follow_up import DROPOUT
from gapmed_bayes.diagnostics.comparison import describe_lasting_part
from gapmed_bayes.diagnostics.results import CheckResult
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.request import Request
from gapmed_bayes.effects.summaries import select_last_time, tabulate_effects, tabulate_with_benefit
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels, append_unit, join_items

EFFECT_NAMES = {"NDE": "Direct effect (NDE)", "NIE": "Through recurrences (NIE)", "TE": "Total effect (TE)"}
LEARNED_CURVES_NOTE = (
    "The coefficients of the mediator's nonlinear and transient terms are changes of slope and steps, and are not "
    "interpretable individually. With a nonlinear term, the count's coefficient is the lasting effect of the first "
    "recurrence. The mediator curves show their sum."
)
TIME_VARYING_NOTE = (
    "The coefficients of the time-varying terms are steps and slopes. With them, the exposure's own coefficient "
    "is its mean log hazard ratio over the periods. The exposure curves and the recurrence curves show their sum."
)


def format_raw_measure(scale: str, labels: DisplayLabels) -> str:
    """Return the name of an effect measure in the data frames' units, where probabilities run from 0 to 1."""
    effect_scale = SCALES[scale]
    unit = labels.time_unit if effect_scale.kind == "time" else None
    return append_unit(labels.fill_template(effect_scale.measure), unit)


def format_effect_name(effect: str, labels: DisplayLabels) -> str:
    return f"Through {labels.mediators} (NIE)" if effect == "NIE" else EFFECT_NAMES[effect]


def format_comparison(request: Request, labels: DisplayLabels) -> str:
    """Return a phrase such as "exercise training against usual care" or "trt = 1 against 0"."""
    comparison = labels.format_arm(request.exposure, request.comparison)
    return f"{comparison} against {labels.format_value(request.exposure, request.reference)}"


def is_randomised(request: Request, labels: DisplayLabels) -> bool:
    return request.exposure in labels.randomised_columns


def has_benefit(effects: EffectDraws, labels: DisplayLabels) -> bool:
    """Return whether one direction is known to be a benefit: the exposure is a treatment, and the outcome is death.

    Only a randomised exposure is known to be a treatment. Another terminal event, such as discharge, may be desirable.
    """
    return is_randomised(effects.request, labels) and labels.is_fatal and not effects.competing


def tabulate_with_probability(effects: EffectDraws, labels: DisplayLabels) -> pd.DataFrame:
    """Return the effect table with the `probability` of `get_direction_noun`, which is NaN for a fixed effect."""
    rows = tabulate_with_benefit(effects)
    increase = rows.positive.where(rows.benefit.notna())
    return rows.assign(probability=rows.benefit if has_benefit(effects, labels) else increase)


def describe_direction(effects: EffectDraws, labels: DisplayLabels) -> str:
    """Return a sentence on which side of the null value is a benefit, or else an increase."""
    request = effects.request
    scale = SCALES[request.scale]
    arm = labels.format_arm(request.exposure, request.comparison)
    if not has_benefit(effects, labels):
        return f"Values above {scale.null:g} indicate an increase under {arm}."
    return f"Values {'above' if scale.higher_is_better else 'below'} {scale.null:g} indicate a benefit of {arm}."


def get_direction_noun(effects: EffectDraws, labels: DisplayLabels) -> str:
    """Return the noun for the direction whose probability is reported: benefit, or an increase."""
    return "benefit" if has_benefit(effects, labels) else "an increase"


def describe_population(request: Request, labels: DisplayLabels) -> list[str]:
    """Return phrases for how the requested population differs from all the fitted subjects."""
    phrases = [
        f"with {labels.format_column(name)} set to {labels.format_value(name, value)}"
        for name, value in (request.at or {}).items()
    ]
    if request.subset:
        groups = [labels.format_group(name, *values) for name, values in request.subset.items()]
        phrases.append(f"in the subgroup {join_items(groups)}")
    if request.population is not None:
        phrases.append("in the given population")
    return phrases


def describe_comparison(request: Request, labels: DisplayLabels) -> str:
    """Return a phrase that names the exposure comparison and the population."""
    return ", ".join([format_comparison(request, labels), *describe_population(request, labels)])


def describe_estimand(request: Request, labels: DisplayLabels) -> str:
    """Return a phrase that names the exposure comparison, the population and any prevented events."""
    return labels.append_hypothetical_clause(describe_comparison(request, labels))


def describe_observed_strategy(labels: DisplayLabels) -> str:
    """Return how an estimate from the observed survival times treats the prevented events, or "" if there are none."""
    clauses = []
    if labels.intercurrent_labels:
        clauses.append(f"includes follow-up after {join_items(labels.intercurrent_labels, 'or')}")
    if DROPOUT in labels.prevented:
        clauses.append(f"treats {labels.format_event(DROPOUT)} as independent censoring")
    return join_items(clauses)


def describe_counterfactual_curves(labels: DisplayLabels) -> str:
    """Return a sentence that defines S[a,b]."""
    survival = f"{labels.survival}, {labels.hypothetical_clause}," if labels.prevented else labels.survival
    return (
        f"S[a,b] is {survival} when {labels.mediators} follow exposure a and the hazard of {labels.death} "
        "follows exposure b, where 0 is the reference and 1 the comparison."
    )


def describe_controlled_effect(labels: DisplayLabels) -> str:
    """Return a sentence that defines the CDE of a model with markers, or "" for any other model."""
    if not labels.markers:
        return ""
    values = "its value" if len(labels.markers) == 1 else "their values"
    return f"The CDE prevents {labels.recurrences}, and holds {join_items(labels.marker_labels)} at {values} at entry."


def describe_proportion_mediated(labels: DisplayLabels) -> str:
    """Return a sentence that defines the proportion mediated."""
    share = f"The proportion of the total effect that is mediated by {labels.mediators}"
    return f"{labels.append_hypothetical_clause(share)}."


def describe_hazard_ratios(labels: DisplayLabels) -> str:
    """Return sentences that define the exposure's conditional and marginal hazard ratios."""
    marginal = labels.append_hypothetical_clause("Marginal ratios compare S[1,1] with S[0,0]")
    return f"Conditional ratios are given {labels.format_conditions('the frailty', 'the history')}. {marginal}."


def describe_baseline_state(labels: DisplayLabels) -> str:
    """Return a sentence on the markers and intercurrent events at which baselines are given, or "" without them."""
    states = [f"with {each} as at entry" for each in labels.marker_labels]
    states += [f"before any {each}" for each in labels.intercurrent_labels]
    return f"They are the hazards {join_items(states)}." if states else ""


def join_sentences(*sentences: str) -> str:
    """Join the `sentences` that are not empty."""
    return " ".join(filter(None, sentences))


def format_table_heading(effects: EffectDraws, labels: DisplayLabels, measure_name: str | None = None) -> str:
    """Return the heading of a table of effects. `measure_name` names the measure if it is not in display units."""
    request = effects.request
    method_phrases = [describe_estimates(effects), format_decomposition(request)]
    if labels.time_unit:
        method_phrases.append(f"time in {labels.time_unit}")
    description = f"{measure_name or labels.format_measure(request.scale)}, {describe_estimand(request, labels)}."
    return f"{description} {describe_direction(effects, labels)}\n{'; '.join(method_phrases)}."


def format_decomposition(request: Request) -> str:
    return f"{request.decomposition.replace('_', ' ')} decomposition"


def describe_estimates(effects: EffectDraws) -> str:
    """Return a phrase that names the kind of point estimate and interval."""
    if effects.method == "truth":
        return "True values"
    means = "Posterior geometric means" if SCALES[effects.request.scale].is_ratio else "Posterior means"
    kind = "Maximum likelihood estimates" if effects.method == "ml" else means
    return f"{kind} and {format_interval_name(effects)}s"


def format_interval_name(effects: EffectDraws) -> str:
    return f"{100 * effects.request.level:g}% {'confidence' if effects.method == 'ml' else 'credible'} interval"


def has_posterior(effects: EffectDraws) -> bool:
    """Return whether the draws are from a posterior, which a probability of benefit requires."""
    return effects.method not in ("ml", "truth")


def has_distinct_lasting_part(effects: EffectDraws, design: Design) -> bool:
    """Return whether the effects have an acute part, so that their lasting part differs from them."""
    return effects.request.scale != "time_out_of_episode" and design.has_acute_component(math.inf)


def format_failed_checks(check_results: Iterable[CheckResult]) -> str:
    """Return a line that lists the failed checks, for a figure that may be shared without the report."""
    names = [check_result.title for check_result in check_results if check_result.failed]
    return f"Failed checks: {', '.join(names)}." if names else ""


def describe_effects(
    effects: EffectDraws,
    labels: DisplayLabels,
    design: Design | None,
    lasting: EffectDraws | None,
    comparisons: Iterable[str] = (),
) -> list[str]:
    """Return paragraphs that interpret the effects at the last time.

    `design` is None for true effects, which need no caveat. `lasting` holds the same effects without the transient
    increase in the hazard after each recurrence. `comparisons` are paragraphs to put directly after the effects.
    """
    paragraphs = [
        _describe_decomposition(effects, rows, cause, labels) for cause, rows in group_by_cause(effects, labels).items()
    ]
    if design is None:
        return paragraphs
    paragraphs += comparisons
    if lasting is not None:
        paragraphs.append(_describe_lasting_part(lasting, design, labels))
    exception = ", other than a constant frailty" if len(design.find_parameter_indices("loading")) else ""
    both = f"{labels.recurrences} and {labels.death}"
    if labels.markers:
        both = f"{labels.death} and a mediator ({join_items([labels.recurrences, *labels.marker_labels], 'or')})"
    caveats = [f"The decomposition is causal only if {both} have no unmeasured common cause{exception}."]
    if not is_randomised(effects.request, labels):
        caveats.append("All three effects also assume that the exposure is unconfounded, given any covariates.")
    if labels.markers:
        caveats.append("The hazards follow a marker's last measured value, so measurement error understates its share.")
    if labels.prevented:
        events = join_items([labels.format_event(name) for name in labels.prevented])
        caveats.append(f"The effects are hypothetical, and assume that the model has every confounder of {events}.")
    return [*paragraphs, join_sentences(f"Parentheses give {format_interval_name(effects)}s.", *caveats)]


def _describe_decomposition(effects: EffectDraws, rows: pd.DataFrame, cause: str, labels: DisplayLabels) -> str:
    """Return a paragraph on one cause's total effect and its indirect and direct parts."""
    request, scale = effects.request, SCALES[effects.request.scale]
    total, indirect, direct = (format_estimate(effects, rows.loc[name], labels) for name in ("TE", "NIE", "NDE"))
    time_phrase = labels.append_hypothetical_clause(f"By {labels.format_time(rows.time.max())}")
    comparison, reference = (
        labels.format_arm(request.exposure, each) for each in (request.comparison, request.reference)
    )
    opening = ", ".join([time_phrase, *describe_population(request, labels), comparison, f"compared with {reference},"])
    outcome = labels.fill_template(scale.outcome, cause)
    if scale.is_ratio:
        sentences = [
            f"{opening} multiplies {outcome} by {total}.",
            f"That is the product of a natural indirect effect (NIE) through {labels.mediators} of {indirect} and a "
            f"natural direct effect (NDE) of {direct}.",
        ]
    else:
        sentences = [
            f"{opening} {_describe_change(effects, rows.loc['TE'], outcome, labels)}.",
            f"The natural indirect effect (NIE) through {labels.mediators} is {indirect}, and the natural direct "
            f"effect (NDE) is {direct}.",
        ]
    if components := _describe_nie_components(effects, cause, labels):
        sentences.append(f"The indirect effect splits into {join_items(components)}.")
    effect_phrases = {"TE": "for the total effect", "NIE": "for the indirect effect", "NDE": "for the direct effect"}
    known = rows.probability.dropna()
    probabilities = [
        f"{format_probability(known[name])} {phrase}" for name, phrase in effect_phrases.items() if name in known
    ]
    if probabilities and has_posterior(effects):
        sentences.append(
            f"The posterior probability of {get_direction_noun(effects, labels)} is {join_items(probabilities)}."
        )
    return " ".join(sentences)


def _describe_change(effects: EffectDraws, row: pd.Series, outcome: str, labels: DisplayLabels) -> str:
    """Return a predicate such as "raises survival by ..." for the total effect in `row`, on a difference scale.

    A decrease is followed by the signed estimate and interval, so that the signs match those in the tables.
    """
    scale, total = SCALES[effects.request.scale], format_estimate(effects, row, labels)
    rounded_estimate = float(total.split()[0])
    if not rounded_estimate < 0:
        return f"{'raises' if rounded_estimate > 0 else 'changes'} {outcome} by {total}"
    size = total.partition(" (")[0].removeprefix("-")
    return f"lowers {outcome} by {size}, a total effect of {scale.format_estimate(row.estimate, row.lower, row.upper)}"


def _describe_nie_components(effects: EffectDraws, cause: str, labels: DisplayLabels) -> list[str]:
    """Return phrases for the NIE at the last time by mediating process."""
    rows = tabulate_effects(effects, effects.request.level)
    if "via" not in rows:
        return []
    rows = rows[(rows.via != "all") & (rows.time == rows.time.max()) & (rows.get("cause", "all") == cause)]
    return [f"{format_estimate(effects, row, labels)} via {labels.format_via(row.via)}" for _, row in rows.iterrows()]


def _describe_lasting_part(lasting: EffectDraws, design: Design, labels: DisplayLabels) -> str:
    """Return a paragraph on the lasting part of the NIE."""
    opening = f"The lasting part of the effect through {labels.mediators}"
    explanation = describe_lasting_part(design, labels)
    caveat = "A transient rise could reflect an acute decline that caused both events."
    if not design.has_acute_component(math.inf):
        return f"{explanation} {caveat}"
    phrases = []
    for cause, rows in group_by_cause(lasting, labels).items():
        nie = rows.loc["NIE"]
        phrase = format_estimate(lasting, nie, labels)
        if cause != "all":
            phrase += f" for {labels.format_cause(cause)}"
        if has_posterior(lasting) and pd.notna(nie.probability):
            direction = get_direction_noun(lasting, labels)
            phrase += f", with a probability of {direction} of {format_probability(nie.probability)}"
        if labels.markers:
            phrase += f"; it splits into {join_items(_describe_nie_components(lasting, cause, labels))}"
        phrases.append(phrase)
    return f"{opening} is {'; and '.join(phrases)}. {explanation} {caveat}"


def group_by_cause(effects: EffectDraws, labels: DisplayLabels) -> dict[str, pd.DataFrame]:
    """Return a table for each cause, with a row for each of the three effects at the last time."""
    rows = select_last_time(tabulate_with_probability(effects, labels)).set_index("effect")
    return dict(list(rows.groupby("cause", sort=False))) if "cause" in rows else {"all": rows}


def format_estimate(effects: EffectDraws, row: pd.Series, labels: DisplayLabels) -> str:
    scale = SCALES[effects.request.scale]
    return scale.format_estimate(row.estimate, row.lower, row.upper, scale.get_unit(labels.time_unit))
