"""The public data sets, and a simulated one. A test is skipped if its data set cannot be downloaded."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data import datasets


def require_dataset(name):
    try:
        datasets.read_dataset(name)
    except gm.DataError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))


def load_dataset(name, **options):
    require_dataset(name)
    return gm.load_dataset(name, **options)


def read_rows(name):
    require_dataset(name)
    return datasets.read_frame(name).reset_index(drop=True)


def simulate_intensive_care():
    """Return start-stop rows with the conventions of frailtypack's `reduce`, and the expected counts.

    Delirium is a hole after a row with `del`. Delirium at entry is recorded at 0.01 days, an exit during delirium 0.01
    days after the hole, and all who reach day 28 are flagged as dead.
    """
    rng, rows = np.random.default_rng(0), []
    counts = dict.fromkeys(["onsets", "at_entry", "exits_in_delirium", "at_end", "deaths", "discharges"], 0)
    for subject in range(300):
        exit_day = min(rng.geometric(0.08) + 1, 28)
        died = exit_day == 28 or rng.random() < 0.2
        counts["at_end" if exit_day == 28 else "deaths" if died else "discharges"] += 1
        start, onset = 0.0, 0.01 if rng.random() < 0.5 else rng.geometric(0.1)
        while onset < exit_day:
            rows.append((subject, start, onset, 1, 0, 0))
            counts["at_entry" if onset == 0.01 else "onsets"] += 1
            start = min(int(onset) + rng.geometric(0.3), exit_day)
            onset = start + rng.geometric(0.1)
        in_delirium = start == exit_day
        counts["exits_in_delirium"] += in_delirium
        stop = 28.01 if exit_day == 28 else exit_day + 0.01 * in_delirium
        rows.append((subject, start, stop, 0, int(died), int(not died)))
    frame = pd.DataFrame(rows, columns=["id", "t.start", "t.stop", "del", "death", "discharge"])
    return frame.assign(treatment=frame.id % 2), counts
