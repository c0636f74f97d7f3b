import re

import numpy as np
import pytest

from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.public_data import load_dataset


@allow_fit_warning
def test_spike_check_suggests_tie_options_that_resolve_it():
    def run_checks(**ties):
        return fit_model("chemo + sex + dukes", load_dataset("readmission", **ties)).checks

    checks = run_checks()
    assert "50 of 109 deaths occur exactly 1 day after" in checks.failed[0].sentence
    assert "tie_window=1 and ties='terminal_only'" in checks.next_step
    assert run_checks(tie_window=1, ties="terminal_only")["spike after a recurrence"].verdict == "pass"
    assert run_checks(tie_window=1, ties="recurrence_first")["spike after a recurrence"].verdict == "note"


@allow_fit_warning
@pytest.mark.parametrize(("days", "decimals"), [(365.25, 15), (365.25, 4), (30.4375, 2), (7, 2)])
def test_spike_check_suggests_valid_tie_window_in_any_unit(days, decimals):
    rows = load_dataset("readmission").to_frame()
    rescaled = rows.assign(start=(rows.start / days).round(decimals), stop=(rows.stop / days).round(decimals))
    window = float(re.search(r"tie_window=(\S+)", fit_model("sex", read_event_frame(rescaled)).checks.next_step)[1])
    assert read_event_frame(rescaled, tie_window=window, ties="terminal_only").n_recurrences == 458 - 50


@allow_fit_warning
def test_spike_check_passes_on_true_hazard_increase_with_coarse_times(hfaction):
    rows = hfaction.to_frame()
    monthly = read_event_frame(rows.assign(stop=np.ceil(rows.stop)), start=None, ties="separate", duplicates="keep")
    assert fit_model("trt_ab", monthly).checks["spike after a recurrence"].verdict == "pass"
    rows = monthly.to_frame()
    rows.loc[rows.query("event == 'censored' and start > 0").index[:3], "stop"] += 0.25  # a few are off the grid
    off_grid = read_event_frame(rows, start=None, ties="separate", duplicates="keep")
    assert fit_model("trt_ab", off_grid).checks["spike after a recurrence"].verdict == "pass"


@allow_fit_warning
def test_spike_check_detects_spike_in_continuous_times(trial):
    rows = trial.to_frame()
    moved = rows.query("event == 'death' and start > 0").index[::8]
    rows.loc[moved, "stop"] = rows.start + 0.01
    assert "tie_window=0.01 " in fit_model("z", read_event_frame(rows)).checks.next_step
