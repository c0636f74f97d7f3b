"""Tests of the R interface and of its page in the docs, against real R."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.helpers import allow_fit_warning

requires_r = pytest.mark.skipif(
    not shutil.which("Rscript") and not os.environ.get("GAPMED_REQUIRE_R"), reason="Rscript is not on PATH"
)


@pytest.fixture
def page(root):
    return (root / "docs/r.md").read_text("utf-8")


def extract_r_blocks(page):
    return re.findall(r"```r\n(.*?)```", page, re.DOTALL)


def run_r(script, directory):
    """Run `script` in `directory`, where the page's clone has this environment, and return its output."""
    (directory / "gapmed_bayes").mkdir()
    (directory / "gapmed_bayes/.venv").symlink_to(sys.prefix)
    (directory / "script.R").write_text(script, "utf-8")
    process = subprocess.run(["Rscript", "script.R"], cwd=directory, capture_output=True, text=True, timeout=500)
    assert process.returncode == 0, process.stderr
    return process


@requires_r
@allow_fit_warning
@pytest.mark.slow
def test_page_runs_and_gives_the_effects_that_python_gives(page, tmp_path):
    epilogue = 'write.csv(effect_table, "effects.csv", row.names = FALSE)'
    process = run_r("\n".join([*extract_r_blocks(page), epilogue]), tmp_path)
    assert "Warning" not in process.stderr
    assert (tmp_path / "effects.png").stat().st_size > 10_000

    fit = gm.load_fit(tmp_path / "fit.nc")
    assert (fit.events.n_subjects, fit.events.n_recurrences, fit.events.n_terminal) == (118, 189, 29)
    assert "recurrent_coef[size[T.large]]" in fit.summary().index  # R's first level, not the alphabet's
    expected = fit.effects("treatment", "placebo", "thiotepa", times=range(6, 49, 6), progress=False).summary()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "effects.csv"), expected, check_dtype=False, atol=1e-12)


@requires_r
@pytest.mark.slow
def test_values_survive_conversion(page, tmp_path):
    run_r(extract_r_blocks(page)[0] + Path(__file__).with_name("conversions.R").read_text("utf-8"), tmp_path)


@requires_r
@pytest.mark.slow
def test_plain_reticulate_reports_lost_missing_values(page, tmp_path):
    script = """
        gm <- import("gapmed_bayes")
        read_rows <- function(x) {
          rows <- data.frame(id = 1:2, t = c(3, 5), status = c(2, 0), x = x)
          gm$read_events(rows, id = "id", time = "t", status = "status", recurrent = 1, terminal = 2)
        }
        try(read_rows(c(TRUE, NA)))
        try(read_rows(c(1L, NA)))
    """
    setup = extract_r_blocks(page)[0].partition("source(")[0]
    stderr = run_r(setup + script, tmp_path).stderr
    assert "logical column 'x' came from R" in stderr
    assert "Column 'x' has the value -2147483648" in stderr
