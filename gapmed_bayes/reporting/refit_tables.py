"""Sentences and tables that set a refit's effects beside the main ones."""

from collections.abc import Sequence

import pandas as pd

from gapmed_bayes.diagnostics.refits import RefitResult
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text
from gapmed_bayes.reporting import narrative, tables


def select_distinct_refits(refits: Sequence[RefitResult], main: EffectDraws) -> dict[str, EffectDraws]:
    """Return the effects of the `refits` that have effects other than `main`, by their capitalized labels."""
    return {
        capitalize_text(each.label) + ("" if each.converged else " (failed its sampling check)"): each.effects
        for each in refits
        if each.effects is not None and each.effects is not main
    }


def describe_refit(refit: RefitResult, main: EffectDraws, labels: DisplayLabels) -> str:
    """Return a paragraph that compares the refit's NIE at the last time with the main one, for each cause."""
    if refit.effects is None or refit.effects is main:
        return refit.explanation
    main_rows, clauses = narrative.group_by_cause(main, labels), []
    for cause, rows in narrative.group_by_cause(refit.effects, labels).items():
        outcome = "" if cause == "all" else f" on {labels.format_cause(cause)}"
        refitted, fitted = (
            narrative.format_estimate(main, each.loc["NIE"], labels) for each in (rows, main_rows[cause])
        )
        clauses.append(f"the NIE{outcome} is {refitted}, against {fitted} in the main analysis")
    last_time = labels.format_time(main.draws.time.values[-1])
    comparison = f"At {last_time}, {refit.label}, {'; '.join(clauses)}."
    warning = "" if refit.converged else "That refit failed its sampling check, so its estimates are unreliable."
    return narrative.join_sentences(comparison, refit.explanation, warning)


def format_refit_heading(main: EffectDraws, labels: DisplayLabels) -> str:
    request = main.request
    last_time = labels.format_time(main.draws.time.values[-1])
    return f"{labels.format_measure(request.scale)} at {last_time}, {narrative.describe_estimand(request, labels)}."


def format_refit_table(main: EffectDraws, refitted: dict[str, EffectDraws], labels: DisplayLabels) -> pd.DataFrame:
    """Return the effects at the last time as text, with a column for the main analysis and one for each refit."""

    def tabulate_last_time(effects: EffectDraws) -> pd.DataFrame:
        rows = summaries.tabulate_estimates(effects)
        return rows[rows.time == rows.time.max()].reset_index(drop=True)

    table = tables.format_effect_keys(tabulate_last_time(main), labels)
    for heading, effects in ({"Main analysis": main} | refitted).items():
        table[heading] = tables.format_intervals(tabulate_last_time(effects), main.request.scale)
    return table
