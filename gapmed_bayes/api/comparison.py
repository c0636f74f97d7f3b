"""Ranking fits by predictive accuracy."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor

import pandas as pd

from gapmed_bayes.api.fit import Fit
from gapmed_bayes.core.errors import ModelError, format_truncated_list
from gapmed_bayes.core.options import convert_whole_float, ensure_list
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.diagnostics import comparison


def compare(
    fits: Mapping[str, Fit] | Sequence[Fit],
    *,
    folds: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Rank fits of the same events by leave-one-subject-out predictive accuracy.

    The model is refitted for subjects whose Pareto k is too high.

    Parameters
    ----------
    fits : mapping of str to Fit, or sequence of Fit
        Two or more fits, optionally by name.
    folds : int, optional
        The number of folds, at least 2. If given, k-fold cross-validation by subject is used instead.
    executor : concurrent.futures.Executor, optional
        The executor that runs the refits.
    progress : bool, default True
        Whether to show progress.

    Returns
    -------
    pandas.DataFrame
        One row per fit, with its `elpd` and stacking `weight`. Fits by "ml" also have AIC and BIC.

    Examples
    --------
    >>> simpler = model.with_terminal(mediator="count").fit(events, method="laplace", seed=1, progress=False)
    >>> table = gm.compare({"default": fit, "count": simpler}, progress=False)
    """
    fits_by_name = (
        dict(fits)
        if isinstance(fits, Mapping)
        else {f"model {number}": fit for number, fit in enumerate(ensure_list(fits), start=1)}
    )
    if len(fits_by_name) < 2 or not all(isinstance(fit, Fit) for fit in fits_by_name.values()):
        type_names = format_truncated_list(f"{name}: {type(fit).__name__}" for name, fit in fits_by_name.items())
        raise ModelError(f"fits must be a list or mapping of two or more fits; got [{type_names}].")
    folds = convert_whole_float(folds)
    if folds is not None and (not isinstance(folds, int) or folds < 2):
        raise ModelError(f"folds must be an integer of at least 2, or None; got {folds!r}.")
    with show_progress(progress) as callback:
        return comparison.compare_posteriors(
            {name: fit._single_posterior for name, fit in fits_by_name.items()}, folds, executor, callback
        )
