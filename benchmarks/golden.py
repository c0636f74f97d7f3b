"""Golden outputs, to show that a refactoring changes no number: python -m benchmarks.golden record|compare [PATH].

They cover every case in tests/cases.py. Draws depend on the processor, so record and compare on one machine.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import gapmed_bayes as gm
from gapmed_bayes.inference.log_posterior import build_log_posterior
from tests.cases import CASES

DEFAULT_PATH = Path("results/golden.json")


def compute_outputs(case):
    events = case.setting.simulate(300, seed=1)
    fit = case.model.fit(events, seed=1, chains=2, draws=20, progress=False)
    (posterior,) = fit._posteriors
    log_posterior = build_log_posterior(posterior.model, posterior.packed)
    log_density, gradient = log_posterior(np.linspace(-0.3, 0.3, log_posterior.size))
    effects = fit.effects("z", 0, 1, times=[0.5, 1.5], carry_forward=True, extrapolate=True, progress=False)
    return {
        "prior_table": fit.priors.to_csv(),
        "log_density": [float(log_density)],
        "gradient": gradient.tolist(),
        "draws": posterior.draws.ravel().tolist(),
        "effects": effects.summary()[["estimate", "lower", "upper"]].to_numpy().ravel().tolist(),
    }


def is_unchanged(actual, expected):
    if isinstance(expected, str):
        return actual == expected
    return len(actual) == len(expected) and np.allclose(actual, expected, rtol=1e-9, atol=1e-12)


def main(command, path=DEFAULT_PATH):
    warnings.simplefilter("ignore", gm.FitWarning)
    path = Path(path)
    outputs = {name: compute_outputs(case) for name, case in CASES.items()}
    if command == "record":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(outputs))
        return 0
    recorded = json.loads(path.read_text())
    changed = [
        f"{name}: {quantity}"
        for name, quantities in recorded.items()
        for quantity, expected in quantities.items()
        if not is_unchanged(outputs[name][quantity], expected)
    ]
    print("\n".join(changed) or f"All outputs of {len(recorded)} cases are unchanged.")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
