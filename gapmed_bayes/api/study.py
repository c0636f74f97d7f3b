"""Simulation studies, and the paper's settings for them."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from gapmed_bayes.api.model import JointModel
from gapmed_bayes.api.printing import Printable
from gapmed_bayes.api.setting import Setting
from gapmed_bayes.core.errors import ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.core.parallel import open_process_pool
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.studies import settings, study
from gapmed_bayes.studies.data_generating_process import DataGeneratingProcess
from gapmed_bayes.studies.study import StudyPlan, compute_fingerprint

if TYPE_CHECKING:
    from gapmed_bayes.reporting.plots.style import Figure

_ASSURANCE_NOTE = (
    "Each replicate's truth is a posterior draw, so power is assurance. Bias and coverage are against each "
    "replicate's own truth, and true is their mean."
)


def paper_setting(name: Literal["I", "II", "III", "IV", "V", "CPCRA"]) -> Setting:
    """Return one of the paper's simulation settings.

    Parameters
    ----------
    name : {"I", "II", "III", "IV", "V", "CPCRA"}
        The setting. "CPCRA" is built on the paper's CPCRA estimates.

    Returns
    -------
    Setting
        The setting.

    Examples
    --------
    >>> trial = gm.paper_setting("I").simulate(200, seed=1)
    """
    fields = settings.build_paper_setting_fields(name)
    return Setting(**fields | {"model": JointModel(**dict(fields["model"]))})


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult(Printable):
    """The results of a simulation study.

    `Study.run` and `load_study` return it.
    """

    _metadata: dict
    _records: list[dict]

    def summary(self) -> pd.DataFrame:
        """Tabulate the performance of each model.

        Returns
        -------
        pandas.DataFrame
            The true value, bias, SDs, coverage, interval width and power, with the counts of failed and unconverged
            replicates.
        """
        return study.summarize_performance(self._metadata, self._records)

    def estimates(self) -> pd.DataFrame:
        """Tabulate the results of every replicate.

        Returns
        -------
        pandas.DataFrame
            Each replicate's true values, estimates and status.
        """
        return study.tabulate_estimates(self._metadata, self._records)

    def power(self, effect: str = "NIE") -> pd.DataFrame:
        """Return the power curve.

        Power is the fraction of intervals that exclude the null value on the side of the setting's effect.

        Parameters
        ----------
        effect : {"NIE", "NDE", "TE"}, default "NIE"
            The effect to test.

        Returns
        -------
        pandas.DataFrame
            One row per model, time and `n`. `mc_error`, `lower` and `upper` are the power's Monte Carlo error and 95%
            interval. `wrong_side` is the fraction of intervals that exclude the null value on the other side.
        """
        return study.tabulate_power(self._metadata, self._records, effect)

    def plot(self, *, n: int | None = None) -> Figure:
        """Plot the results of the study.

        Parameters
        ----------
        n : int, optional
            One of the study's sample sizes.

        Returns
        -------
        matplotlib.figure.Figure
            The NIE's power curve if there are several sample sizes. For one size, or if `n` is given, the coverage,
            bias and power.
        """
        from gapmed_bayes.reporting import plots

        sizes = self._metadata.get("n", [])
        table = self.summary()
        if table.empty:
            raise ModelError("The study has no results to plot. Call Study.run first.")
        if n is None and len(sizes) > 1:
            return plots.plot_power_curve(self.power(), self._metadata)
        if n is not None and n not in sizes:
            raise ModelError(format_unknown_name("n", n, sizes))
        return plots.plot_study(table if n is None else table[table.n == n], self._metadata)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        sections: list[str | pd.DataFrame] = [self.summary()]
        if self._metadata.get("assurance"):
            sections.append(_ASSURANCE_NOTE)
        if errors := [record["error"] for record in self._records if record["status"] == "failed"]:
            sections.append(
                f"{len(errors)} fits failed, and are not in the figures: {format_truncated_list(errors, 3)}"
            )
        return sections


class Study(StudyPlan):
    """A simulation study: trials simulated from a setting, each fitted by every model.

    Parameters
    ----------
    truth : Setting
        The data-generating process.
    n : int or sequence of int
        The total number of subjects in all arms, or a list of such sample sizes.
    effects : dict
        The arguments of `Fit.effects`. They must include `times`.
    fit : dict, optional
        The arguments of `JointModel.fit`.
    models : mapping of str to JointModel, optional
        The models to fit, by name. By default, the setting's model.
    averages : mapping, optional
        Model averages by name, each as `{"models": [...], "weights": "stacking"}`. The other weights are
        "pseudo_bma" and "equal".
    replicates : int, default 200
        The number of trials of each size.
    assurance : bool, default False
        Whether each replicate draws its true values from the posterior. The setting must come from a fit.
    seed : int, default 0
        The random seed. A trial's result depends only on this, on its size and on its index.

    Examples
    --------
    >>> request = {"exposure": "trt", "reference": 0, "comparison": 1, "times": [2]}
    >>> study = gm.Study(fit.to_setting(), n=[500, 1000, 2000], effects=request)
    """

    def __init__(
        self, truth: DataGeneratingProcess, *, models: Mapping[str, Spec] | None = None, **options: Any
    ) -> None:
        super().__init__(truth=truth, models=models or {"true model": getattr(truth, "model", None)}, **options)

    def fingerprint(self) -> str:
        """Return a hash of the study's specification.

        Returns
        -------
        str
            The hash. Studies with the same hash can share an output directory.
        """
        return compute_fingerprint(self)

    def run(
        self, folder: str | os.PathLike | None = None, *, executor: Executor | None = None, progress: bool = True
    ) -> StudyResult:
        """Run the study, or resume it from saved results.

        Parameters
        ----------
        folder : str or os.PathLike, optional
            The output directory. Results are saved as they finish, and a second run resumes from them.
        executor : concurrent.futures.Executor, optional
            The executor that runs the replicates. By default, local processes.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        StudyResult
            The results, with `summary()`, `power()` and `plot()`.
        """
        with ExitStack() as stack:
            executor = executor or stack.enter_context(open_process_pool())
            callback = stack.enter_context(show_progress(progress))
            return StudyResult(
                *study.run_replicates(self, None if folder is None else Path(folder), executor, callback)
            )


def load_study(folder: str | os.PathLike) -> StudyResult:
    """Load the results that a study has saved so far.

    Parameters
    ----------
    folder : str or os.PathLike
        The output directory that was passed to `Study.run`.

    Returns
    -------
    StudyResult
        The saved results.
    """
    return StudyResult(*study.read_study(Path(folder)))
