"""Text for a terminal or a configuration file is escaped and portable."""

import os
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest

import gapmed_bayes as gm
from gapmed_bayes.cli.template import make_relative
from tests.helpers import fit_model, read_event_frame


def test_control_characters_are_escaped(trial):
    rows = trial.to_frame()
    rows = rows.assign(arm=rows.z.map({0: "a\x1b[2J", 1: "b\x9b\r"}))
    events = read_event_frame(rows, labels={"recurrence": "stay\x1b]0;title\x07"})
    fit = fit_model(gm.JointModel("arm", time_varying=False), events)
    with pytest.raises(gm.DataError) as error:
        read_event_frame(rows.assign(id=rows.arm))
    results = [events, fit, fit.checks, fit.effects("arm", "a\x1b[2J", "b\x9b\r", times=[1]), error.value]
    text = "".join(map(str, results))
    assert r"stay\x1b]0;title\x07" in text
    assert not set(text) & set("\x1b\x9b\r\x07")


def test_command_line_escapes_characters_outside_output_encoding(tmp_path):
    (tmp_path / "a.csv").write_text("id,t,s,arm ≥ 1\n1,1,1,0\n1,2,2,0\n2,1,1,1\n2,3,2,1\n", "utf-8")
    analysis = """
        data = { file = "a.csv", id = "id", time = "t", status = "s", recurrent = 1, terminal = 2 }
        model = { recurrent = "`arm ≥ 1`", terminal = { formula = "1", mediator = "count" } }
        effects = { exposure = "arm ≥ 1", reference = 0, comparison = 1, times = [1] }
    """
    (tmp_path / "a.toml").write_text(analysis, "utf-8")
    command = [sys.executable, "-m", "gapmed_bayes", "check", tmp_path / "a.toml"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert rb"arm \u2265 1" in result.stdout, result.stderr


@pytest.mark.parametrize(("data", "expected"), [("c:/data/a.csv", "../data/a.csv"), ("D:/a.csv", "D:/a.csv")])
def test_init_writes_an_absolute_path_across_windows_drives(data, expected):
    assert make_relative(PureWindowsPath(data), PureWindowsPath("C:/analyses")).as_posix() == expected
