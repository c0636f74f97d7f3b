"""Default fits and their checks, over many seeds: python -m benchmarks.convergence [SEEDS]."""

import sys
import warnings
from functools import partial

import pandas as pd

import gapmed_bayes as gm
from gapmed_bayes.core.parallel import open_process_pool
from gapmed_bayes.model.terms.mediator_formula import DEFAULT_MEDIATOR


def run_replicate(name, seed):
    """Fit the setting's formulas with the default cuts and mediator, and return diagnostics and failed checks."""
    setting = gm.paper_setting(name)
    model = setting.model.with_terminal(cuts=None, mediator=DEFAULT_MEDIATOR)
    model = model.replace(recurrent=model.recurrent[""].replace(cuts=None))
    with warnings.catch_warnings(action="ignore"):
        events = setting.simulate(400 if name == "I" else 467, seed=seed)
        fit = model.fit(events, seed=seed, progress=False)
        checks = fit.check() if name == "I" else fit.checks
    diagnostics = fit.checks["sampling"].table.iloc[0]
    return {**diagnostics, "failed": ", ".join(check.name for check in checks.failed)}


if __name__ == "__main__":
    seed_count = int(sys.argv[1]) if sys.argv[1:] else 40
    with open_process_pool() as pool:
        for name, count in (("I", seed_count), ("CPCRA", seed_count // 2)):
            table = pd.DataFrame(pool.map(partial(run_replicate, name), range(count)))
            print(f"Setting {name}, {count} seeds\n{table.describe().loc[['min', 'mean', 'max']].to_string()}")
            print(f"Seeds with a failed check: {table.failed[table.failed != ''].to_dict()}", flush=True)
