"""The sensitivity of the effects to the hazard of death after dropout, which no data can show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.formatting import SCALES, format_time_point
from gapmed_bayes.data.follow_up import FollowUp, format_level
from gapmed_bayes.diagnostics.comparison import describe_range, find_null_crossings
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects
from gapmed_bayes.effects.request import Request
from gapmed_bayes.effects.summaries import select_last_time
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.specification import Spec

_DEFAULT_RATIOS = (0.125, 0.25, 0.5, 1, 2, 4, 8)


class DropoutVariant(NamedTuple):
    """A `ratio` that multiplies the hazard of death after dropout, under the value `arm` of the exposure."""

    arm: Any
    ratio: float


class TippingPoint(NamedTuple):
    """The `ratio` in one `arm` at which the interval of `effect` starts or stops excluding the null value."""

    effect: str
    arm: Any
    ratio: float


def validate_dropout(spec: Spec) -> None:
    if spec.dropout is None:
        raise ModelError("to='dropout' needs data that declare dropout. Pass dropout= to read_events, and fit again.")


def list_variants(request: Request, values: Sequence | None) -> list[DropoutVariant]:
    """Return each of `values` in each arm. A ratio of 1 is always included, since tipping points are judged from it."""
    ratios = sorted({1.0, *map(float, values or _DEFAULT_RATIOS)})
    return [DropoutVariant(arm, ratio) for arm in (request.reference, request.comparison) for ratio in ratios]


def compute_variant_effects(
    posteriors: Sequence[Posterior], effects: EffectDraws, variant: DropoutVariant
) -> EffectDraws:
    """Return the effects of the same request as `effects`, under `variant`."""
    if variant.ratio == 1:
        return effects
    ratios = (variant.ratio, 1.0) if variant.arm == effects.request.reference else (1.0, variant.ratio)
    return compute_posterior_effects(posteriors, effects.request, dropout_ratios=ratios)


def summarize_dropout(table: pd.DataFrame, request: Request, data: FollowUp) -> tuple[str, tuple[TippingPoint, ...]]:
    """Return the concluding sentences and the tipping points, at the last time and for the first cause."""
    scale, labels = SCALES[request.scale], DisplayLabels.from_data(data)
    rows = select_last_time(table).drop_duplicates(["arm", "dropout", "effect"])
    tipping_points = []
    for (effect, arm), curve in rows.groupby(["effect", "arm"], sort=False):
        log_ratios = find_null_crossings(np.log(curve.dropout.to_numpy()), curve, scale.null)
        tipping_points += [TippingPoint(str(effect), arm, float(ratio)) for ratio in np.exp(log_ratios)]

    cause = rows.iloc[0].get("cause", "all")
    outcome = "" if cause == "all" else f" on {labels.format_cause(cause)}"
    hazard = f"hazard of {labels.death}" if len(data.causes) == 1 else "terminal hazards"
    sentences = [
        f"After dropout, the {hazard} in one arm at a time could be {rows.dropout.min():g} to {rows.dropout.max():g} "
        f"times the model's. At {format_time_point(rows.time.max(), data.time_unit)} the NIE{outcome} then "
        f"{describe_range(rows[rows.effect == 'NIE'], scale, data.time_unit)}."
    ]
    for effect in dict.fromkeys(point.effect for point in tipping_points):
        points_text = " and ".join(
            _format_point(each, request, data) for each in tipping_points if each.effect == effect
        )
        usual = rows[(rows.effect == effect) & (rows.dropout == 1)].iloc[0]
        state = "includes" if usual.lower <= scale.null <= usual.upper else "excludes"
        sentences.append(f"The {effect}'s interval {state} the null value. That changes at a ratio of {points_text}.")
    if not tipping_points:
        sentences.append("None of these ratios changes whether the interval of an effect includes the null value.")
    return " ".join(sentences), tuple(tipping_points)


def _format_point(point: TippingPoint, request: Request, data: FollowUp) -> str:
    level = data.labels.get_level_label(request.exposure, point.arm) or format_level(point.arm)
    return f"about {float(f'{point.ratio:.2g}'):g} under {data.labels.get_column_label(request.exposure)} = {level}"
