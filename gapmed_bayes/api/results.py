"""The results that a `Fit` or its `Effects` return: checks, sensitivity analyses and contrasts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from gapmed_bayes.api.printing import Printable, format_html_paragraph
from gapmed_bayes.core.errors import ModelError, format_unknown_name
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.diagnostics import results, sensitivity
from gapmed_bayes.diagnostics.dropout import TippingPoint
from gapmed_bayes.diagnostics.results import CheckResult, remove_subject_ids
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.summaries import get_loading_draws
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting import narrative, tables
from gapmed_bayes.reporting.tables import render_html

if TYPE_CHECKING:
    from gapmed_bayes.reporting.plots.style import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Check(Printable, CheckResult):
    """The result of one diagnostic check.

    Attributes
    ----------
    name : str
        The name of the check, which is the same for all data.
    title : str
        The name as it is displayed, with the label of the terminal event in place of "deaths" or "survival".
    verdict : {"pass", "fail", "skipped", "note"}
        The outcome. "note" means that the data carry little information about a quantity.
    sentence : str
        A description of the result.
    table : pandas.DataFrame
        The statistics that the check computed.
    failed : bool
        Whether the verdict is "fail".
    advice : str
        The recommended action, or an empty string if there is none.
    subjects : tuple
        The ids of the subjects that the check singles out.
    """

    _labels: DisplayLabels = field(default_factory=DisplayLabels)

    def plot(self) -> Figure:
        """Plot the result of the check.

        Returns
        -------
        matplotlib.figure.Figure
            The diagnostic plot.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_check(self.title, self.picture, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        table = tables.label_event_column(self.table, self._labels)
        return [f"{self.title}: {self.verdict}. {self.sentence}", *([] if table.empty else [table])]


class Checks(Printable, Sequence[Check]):
    """A sequence of `Check` results, indexed by integer, by name or by title.

    `Fit.checks`, `Fit.check` and `JointModel.prior_predictive` return it.

    Examples
    --------
    >>> verdict = fit.checks["sampling"].verdict
    """

    def __init__(
        self, findings: Sequence[CheckResult], data: FollowUp | None = None, digest: str | None = None
    ) -> None:
        self._digest = digest
        labels, names = DisplayLabels.from_data(data), [result_field.name for result_field in fields(CheckResult)]
        self._checks = {
            result.name: Check(**{name: getattr(result, name) for name in names}, _labels=labels) for result in findings
        }

    def __len__(self) -> int:
        return len(self._checks)

    def __iter__(self) -> Iterator[Check]:
        return iter(self._checks.values())

    def __getitem__(self, key: int | str) -> Check:  # type: ignore[override]
        if not isinstance(key, str):
            return list(self)[key]
        checks = {check.title: check for check in self} | self._checks
        if key not in checks:
            raise ModelError(format_unknown_name("check", key, checks))
        return checks[key]

    @property
    def failed(self) -> list[Check]:
        """The failed checks, in the order in which to address them."""
        return results.list_failures(self)

    @property
    def notes(self) -> list[Check]:
        """The checks with the verdict "note": results to report that do not indicate misspecification."""
        return [check for check in self if check.verdict == "note"]

    @property
    def next_step(self) -> str | None:
        """The first recommended action, or None if no check failed."""
        return results.get_next_step(self)

    def summary(self) -> pd.DataFrame:
        """Tabulate the checks.

        Subject ids are removed from the text. They are in each check's `subjects`.

        Returns
        -------
        pandas.DataFrame
            One row per check, with the columns `name`, `verdict` and `sentence`.

        Examples
        --------
        >>> table = fit.checks.summary()
        """
        sentences = [f"{remove_subject_ids(check.observation)} {check.advice}".strip() for check in self]
        rows = [(check.name, check.verdict, sentence) for check, sentence in zip(self, sentences, strict=True)]
        return pd.DataFrame(rows, columns=["name", "verdict", "sentence"])

    def format_brief(self) -> str:
        """Format the checks for a terminal, without the text of those that passed.

        Returns
        -------
        str
            The counts of passed and failed checks, and the text of every check that did not pass.
        """
        not_passed = Checks([check for check in self if check.verdict != "pass"])
        return f"{len(self) - len(not_passed)} checks passed and {len(self.failed)} failed.\n{not_passed}".strip()

    def _list_sections(self) -> list[str | pd.DataFrame]:
        lines = [
            f"[FAIL] {check.title}: {check.details}"
            if check.failed
            else f"[{check.verdict}] {check.title}: {check.sentence}"
            for check in self
        ]
        return ["\n".join(lines), *self._format_next_step()]

    def _repr_html_(self) -> str:
        sentences = [check.details if check.failed else check.sentence for check in self]
        table = self.summary().assign(name=[check.title for check in self], sentence=sentences)
        return "\n".join([render_html(table), *map(format_html_paragraph, self._format_next_step())])

    def _format_next_step(self) -> list[str]:
        return [f"Next step: {self.next_step}"] if self.failed else []


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Printable):
    """The effects under each variant of one assumption.

    `Effects.sensitivity` returns it.
    """

    _result: sensitivity.Sensitivity
    _posteriors: tuple[Posterior, ...]

    @property
    def sentence(self) -> str:
        """A description of the result of the analysis."""
        return self._result.sentence

    @property
    def tipping_points(self) -> tuple[float, ...] | tuple[TippingPoint, ...]:
        """The values at which an interval at the last time starts or stops excluding the null value.

        For "confounding" they are loadings, and the interval is the NIE's. For "dropout" each is a named tuple of
        `effect`, `arm` and `ratio`. Other analyses have none.
        """
        return self._result.tipping_points

    def summary(self) -> pd.DataFrame:
        """Tabulate the effects under each variant.

        Returns
        -------
        pandas.DataFrame
            The effects by variant. The "frailty" analysis adds stacking weights, and the "mediator" analysis adds LOO
            scores. The "dropout" analysis has each ratio in the column `dropout`, and its exposure in `arm`.
        """
        return self._result.table.copy()

    def plot(self) -> Figure:
        """Plot the NDE and NIE at the last time under each variant.

        Returns
        -------
        matplotlib.figure.Figure
            The plot. For "confounding", the main fit's posterior of the loading is drawn below the effects. For
            "dropout", the three effects are drawn against the ratio in each arm.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_sensitivity(self._result, get_loading_draws(self._posteriors), self._labels)

    @property
    def _labels(self) -> DisplayLabels:
        return DisplayLabels.from_data(self._posteriors[0].data)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        heading = tables.format_sensitivity_heading(self._result, self._labels)
        return [self.sentence, heading, tables.format_sensitivity_table(self._result, self._labels)]


@dataclass(frozen=True, eq=False, repr=False)
class Contrast(Printable):
    """The difference between the effects of two subgroups or arms, or their ratio on a ratio scale.

    `Effects.contrast` returns it.
    """

    _effect_draws: EffectDraws
    _name: str
    _shared_description: str
    _labels: DisplayLabels
    _warnings: tuple[str, ...]

    @property
    def draws(self) -> xr.Dataset:
        """The draws of the contrasts of `NDE`, `NIE` and `TE`, over chain, draw and time."""
        return self._effect_draws.draws.copy(deep=True)

    @property
    def warnings(self) -> list[str]:
        """The warnings of both effects and of their contrast."""
        return list(self._warnings)

    def summary(self) -> pd.DataFrame:
        """Tabulate the contrast.

        Returns
        -------
        pandas.DataFrame
            One row per effect and time, with the columns `estimate`, `lower` and `upper`.
        """
        table = summaries.tabulate_estimates(self._effect_draws)
        table.attrs = {"description": self._name, "warnings": self.warnings}
        return table

    def plot(self) -> Figure:
        """Draw a forest plot of the contrast.

        Returns
        -------
        matplotlib.figure.Figure
            The plot, with one row per time.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_contrasts({self._name: self._effect_draws}, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        effects = ", ".join(
            filter(None, [self._labels.format_measure(self._effect_draws.request.scale), self._shared_description])
        )
        heading = f"Contrast: {self._name}.\n{effects}. {narrative.describe_estimates(self._effect_draws)}."
        return [heading, tables.format_contrast_table(self._effect_draws, self._labels), *self._warnings]
