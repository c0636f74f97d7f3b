"""Multiple imputation of covariates by statsmodels' chained equations, with predictive mean matching.

docs/missing.md describes the method.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from statsmodels.imputation.mice import MICEData
from statsmodels.tools.sm_exceptions import SingularMatrixWarning

from gapmed_bayes.core.errors import DataError
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.outcome_summaries import summarize_outcomes
from gapmed_bayes.data.value_parsing import is_numeric

_DONOR_COUNT, _BURN_IN_CYCLES, _CYCLES_PER_IMPUTATION = 10, 10, 3
# A regression needs this many more observed values than it has predictors.
_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 10


@dataclass(frozen=True, eq=False)
class _NumericEncoding:
    """An incomplete numeric column, as one standardised variable."""

    levels: pd.Index  # the distinct observed values, in increasing order
    scores: np.ndarray  # the standardised value of each level
    variables: pd.DataFrame

    @classmethod
    def from_column(cls, column: pd.Series, prefix: str) -> _NumericEncoding:
        codes, levels = pd.factorize(column, sort=True)
        scores = _standardize(levels.to_numpy(float))
        return cls(levels, scores, pd.DataFrame({prefix: np.where(column.isna(), np.nan, scores[codes])}))

    def encode_predictors(self, completed: pd.DataFrame) -> np.ndarray:
        return completed[list(self.variables)].to_numpy()

    def decode_values(self, completed: pd.DataFrame) -> pd.Index:
        """Return every subject's value. Matching imputes only observed values, so each score is that of a level."""
        return self.levels[np.searchsorted(self.scores, self.encode_predictors(completed).ravel())]


@dataclass(frozen=True, eq=False)
class _FactorEncoding:
    """An incomplete factor, as nested indicators, since matching needs numbers and levels need have no order.

    Indicator k is whether the level's index exceeds k. It is observed only in subjects whose index is at least k.
    """

    levels: pd.Index  # by increasing frequency, so that even the last indicator is observed in many subjects
    variables: pd.DataFrame

    @classmethod
    def from_column(cls, column: pd.Series, prefix: str) -> _FactorEncoding:
        codes, levels = pd.factorize(column)
        levels = levels[np.argsort(np.bincount(codes[codes >= 0]), kind="stable")]
        codes = levels.get_indexer(column)
        indicators = {f"{prefix}_{k}": np.where(codes >= k, codes > k, np.nan) for k in range(len(levels) - 1)}
        return cls(levels, pd.DataFrame(indicators))

    def encode_predictors(self, completed: pd.DataFrame) -> np.ndarray:
        """Return the cumulative products of the indicators, which span the same space as the factor's contrasts."""
        return completed[list(self.variables)].to_numpy().cumprod(axis=1)

    def decode_values(self, completed: pd.DataFrame) -> pd.Index:
        return self.levels[self.encode_predictors(completed).sum(axis=1).astype(int)]


class _ChainedEquations(MICEData):
    """`MICEData` on ready matrices, since its formulas would take 30 times as long as its regressions."""

    def __init__(
        self, encodings: list[_NumericEncoding | _FactorEncoding], predictors: np.ndarray, rng: np.random.Generator
    ) -> None:
        variables = pd.concat([encoding.variables for encoding in encodings], axis=1)
        # MICEData drops the rows in which every column is missing.
        super().__init__(variables.assign(intercept=1.0), rng=rng)
        self.k_pmm = _DONOR_COUNT
        self._encodings, self._predictors = encodings, predictors

    def get_fitting_data(self, vname: str) -> tuple[np.ndarray, np.ndarray, dict, dict]:
        observed = self.ix_obs[vname]
        return self.data[vname].to_numpy()[observed], self._build_matrix(vname)[observed], {}, {}

    def get_split_data(self, vname: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict, dict]:
        """Return a bootstrap sample of the donors, and the recipients' predictors.

        Matching is invariant to the scale of the predictions, so fixed donors would give too little variance.
        """
        donors = self.rng.choice(self.ix_obs[vname], len(self.ix_obs[vname]))
        matrix = self._build_matrix(vname)
        return self.data[vname].to_numpy()[donors], matrix[donors], matrix[self.ix_miss[vname]], {}, {}

    def _build_matrix(self, variable: str) -> np.ndarray:
        others = [each.encode_predictors(self.data) for each in self._encodings if variable not in each.variables]
        return np.column_stack([self.data["intercept"], self._predictors, *others])

    def run_cycles(self, cycle_count: int) -> None:
        # Collinear predictors are harmless, since only the predictions are used.
        with warnings.catch_warnings(action="ignore", category=SingularMatrixWarning):
            self.update_all(cycle_count)


def impute_covariates(
    data: FollowUp,
    columns: Sequence[str],
    factors: Collection[str],
    exposure: str | None,
    site: str | None,
    rng: np.random.Generator,
) -> Iterator[FollowUp]:
    """Yield copies of `data` without end, each with new imputations of the missing values of `columns`.

    `factors` are the columns that are categorical even if they are numbers. The `exposure`, the `site` and any
    time-varying column must be complete.
    """
    table = data.covariates.select_columns(columns).get_entry_values().reset_index(drop=True)
    factors = {name for name, column in table.items() if name in factors or not is_numeric(column)}
    incomplete = [name for name, column in table.items() if column.hasnans]
    encodings = {
        name: (_FactorEncoding if name in factors else _NumericEncoding).from_column(table[name], f"incomplete_{index}")
        for index, name in enumerate(incomplete)
    }
    variables = pd.concat([encoding.variables for encoding in encodings.values()], axis=1)
    predictors = _build_predictors(data, table.drop(columns=incomplete), factors, exposure, site, variables)
    # Subjects with equal predictors would all share the same few donors, unless a random column separates them.
    predictors = np.column_stack([predictors, rng.normal(size=len(data))])
    for name, encoding in encodings.items():
        other_count = variables.shape[1] - encoding.variables.shape[1]
        _validate_observed_count(name, encoding.variables, predictors.shape[1] + other_count)

    sampler = _ChainedEquations(list(encodings.values()), predictors, rng)
    is_chained = len(incomplete) > 1  # otherwise no regression depends on an earlier imputation
    sampler.run_cycles(_BURN_IN_CYCLES if is_chained else 0)
    while True:
        sampler.run_cycles(_CYCLES_PER_IMPUTATION if is_chained else 1)
        yield fill_missing(data, {name: encoding.decode_values(sampler.data) for name, encoding in encodings.items()})


def fill_missing(data: FollowUp, values: dict[str, pd.Index | pd.Series]) -> FollowUp:
    """Return `data` with every subject's `values` of constant columns, and a record of which had been missing."""
    constant, imputed = data.covariates.constant.copy(deep=False), {}
    for name, completed in values.items():
        column_name = data.covariates.resolve_name(name)
        imputed[column_name] = constant[column_name].isna().to_numpy()
        constant[column_name] = completed.array
    return replace(data, covariates=replace(data.covariates, constant=constant), imputed=imputed)


def _build_predictors(
    data: FollowUp,
    complete: pd.DataFrame,
    factors: Collection[str],
    exposure: str | None,
    site: str | None,
    variables: pd.DataFrame,
) -> np.ndarray:
    """Return the standardised predictors that all the regressions share. `variables` are those to be imputed."""

    def encode_column(name: str) -> np.ndarray:
        if name in factors:
            return pd.get_dummies(complete[name], drop_first=True).to_numpy(float)
        return complete[[name]].to_numpy(float)

    outcomes = summarize_outcomes(data)
    blocks = [outcomes, *(encode_column(name) for name in complete if name != site)]
    if exposure is not None:  # these products let a covariate's effect differ between the arms
        blocks += [_standardize(outcomes) * contrast[:, None] for contrast in encode_column(exposure).T]
    if site is not None:
        blocks.append(_average_other_subjects(variables, pd.factorize(complete[site])[0]))
    if data.weights is not None:
        blocks.append(np.log(data.weights))
    matrix = np.column_stack(blocks)
    return _standardize(matrix[:, np.ptp(matrix, axis=0) > 0])


def _average_other_subjects(variables: pd.DataFrame, site_codes: np.ndarray) -> np.ndarray:
    """Return the mean of each centred variable over the other subjects of the same site, or 0 if none has a value.

    One indicator for each site would leave no degrees of freedom in a matched cohort.
    """
    centred, is_observed = (variables - variables.mean()).fillna(0), variables.notna().astype(int)
    total = centred.groupby(site_codes).transform("sum") - centred
    count = is_observed.groupby(site_codes).transform("sum") - is_observed
    return (total / count.clip(lower=1)).to_numpy()


def _standardize(values: np.ndarray) -> np.ndarray:
    sd = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(sd > 0, sd, 1)


def _validate_observed_count(name: str, variables: pd.DataFrame, predictor_count: int) -> None:
    """Raise a `DataError` if one of the `variables` that encode the column `name` has too few values to regress."""
    observed_count = variables.count().min()
    if observed_count < (min_count := predictor_count + _MIN_RESIDUAL_DEGREES_OF_FREEDOM):
        levels = " in its two most frequent levels" if variables.shape[1] > 1 else ""
        raise DataError(
            f"Imputing {name!r} from {predictor_count} predictors needs {min_count} observed values{levels}; got "
            f"{observed_count}. Remove covariates from the model, merge levels, or use missing='drop'."
        )
