"""`Refit`: the effects of a refit with one change, beside the main effects."""

from dataclasses import dataclass

import pandas as pd

from gapmed_bayes.api.printing import Printable
from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.diagnostics.refits import RefitResult
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting import narrative, refit_tables


@dataclass(frozen=True, eq=False, repr=False)
class Refit(Printable):
    """The effects after a refit with one change. Printing it sets them beside the main effects.

    `Effects.zero_loading` returns it.
    """

    _result: RefitResult
    _main_draws: EffectDraws
    _labels: DisplayLabels

    @property
    def name(self) -> str:
        """The name of the change, such as "zero_loading"."""
        return self._result.name

    @property
    def available(self) -> bool:
        """Whether the refit gave effects. If not, `sentence` gives the reason."""
        return self._result.effects is not None

    @property
    def sentence(self) -> str:
        """The refit's NIE at the last time beside the main one, and what the difference means."""
        return refit_tables.describe_refit(self._result, self._main_draws, self._labels)

    def summary(self) -> pd.DataFrame:
        """Tabulate the refit's effects.

        Returns
        -------
        pandas.DataFrame
            The rows and columns of `Effects.summary`, and `converged`, which is whether the refit passed its sampling
            check.

        Raises
        ------
        ModelError
            If the refit is not `available`.
        """
        if (effects := self._result.effects) is None:
            raise ModelError(self._result.explanation)
        table = summaries.tabulate_effects(effects, effects.request.level).drop(columns=["sd", "positive"])
        return table.assign(converged=self._result.converged)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        main, labels = self._main_draws, self._labels
        if not (refitted := refit_tables.select_distinct_refits([self._result], main)):
            return [self.sentence]
        heading = f"{refit_tables.format_refit_heading(main, labels)} {narrative.describe_estimates(main)}."
        return [self.sentence, heading, refit_tables.format_refit_table(main, refitted, labels)]
