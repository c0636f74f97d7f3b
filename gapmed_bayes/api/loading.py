"""Loading a saved fit, including a partial one from release 0.1.0."""

import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from gapmed_bayes.api.events import Events
from gapmed_bayes.api.fit import Fit
from gapmed_bayes.api.model import JointModel
from gapmed_bayes.core.errors import FitWarning, ModelError
from gapmed_bayes.core.options import validate_level
from gapmed_bayes.reporting.parameter_tables import summarize_draws
from gapmed_bayes.storage import fit_format
from gapmed_bayes.storage.fit_format import StoredDraws


class PartialFit(Fit):
    """A fit from release 0.1.0 that has only its draws, data and summary.

    Any member that needs the design raises a `ModelError` that explains why it is unavailable.

    Parameters
    ----------
    stored : `StoredDraws`
        The contents of the saved file.
    """

    def __init__(self, stored: StoredDraws) -> None:
        self._stored = stored

    @property
    def events(self) -> Events:
        """The fitted data."""
        return Events(self._stored.data)

    @property
    def method(self) -> str:
        """The inference method."""
        return self._stored.options.method

    @property
    def seed(self) -> int | None:
        """The random seed of the fit."""
        return self._stored.options.seed

    @cached_property
    def idata(self) -> xr.DataTree:
        """The stored draws, for ArviZ."""
        return self._stored.tree

    def summary(self, *, level: float = 0.95) -> pd.DataFrame:
        """Summarise the stored draws.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The median and interval of each parameter.
        """
        columns = {}
        for name, variable in self.idata["posterior"].data_vars.items():
            draws = variable.stack(sample=["chain", "draw"])
            if str(name).endswith("log_rate"):
                name = str(name).replace("log_rate", "rate")
                draws = np.exp(draws)
            if draws.ndim == 1:
                columns[name] = draws.values
            else:
                columns |= {f"{name}[{label}]": row.to_numpy() for label, row in draws.to_pandas().iterrows()}
        table = pd.DataFrame(columns)
        return summarize_draws(table, table.median(), validate_level(level))

    def describe_limitations(self) -> str:
        """Explain why this fit has no effects or checks.

        Returns
        -------
        str
            The message, with the stored reason and the advice to refit.
        """
        return (
            "Release 0.1.0 misread a formula of this fit, in a way that cannot be reproduced, so it has only its "
            f"draws, data and summary. For effects and checks, refit the model to fit.events. {self._stored.reason}"
        )

    @property
    def _posteriors(self) -> NoReturn:
        raise ModelError(self.describe_limitations())

    def _list_sections(self) -> list[str | pd.DataFrame]:
        return [self.describe_limitations(), self.summary()]


def load_fit(path: str | os.PathLike) -> Fit:
    """Load a fit that `Fit.save` wrote, in this release or an earlier one.

    No code in the file is executed.

    Parameters
    ----------
    path : str or os.PathLike
        The netCDF file.

    Returns
    -------
    Fit
        The saved fit. If the design of a fit from release 0.1.0 cannot be reproduced, it has only its draws, data
        and summary, and a `FitWarning` is issued.
    """
    content = fit_format.decode_fit(Path(path), JointModel)
    if not isinstance(content, fit_format.StoredDraws):
        return Fit(tuple(content))
    fit = PartialFit(content)
    warnings.warn(fit.describe_limitations(), FitWarning, stacklevel=2)
    return fit
