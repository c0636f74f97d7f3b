"""An analysis file for the simulated trial, and a call of the command line."""

from gapmed_bayes.cli import main

ANALYSIS = """
seed = 1
[data]
file = "trial.csv"
id = "id"
time = "stop"
status = "event"
recurrent = "recurrence"
terminal = "death"
censored = "censored"
[model]
frailty = "normal"
recurrent = { formula = "z + x", classes = 2, cuts = [0.1] }
terminal = { formula = "z + x", mediator = "count" }
priors = { loading = { family = "Normal", mu = 0, sigma = 1 } }
[fit]
method = "laplace"
draws = 50
[effects]
exposure = "z"
reference = 0
comparison = 1
times = [1, 2]
[sensitivity]
cuts = [2]
[report]
all_checks = false
"""


def write_analysis(directory, events, text=ANALYSIS):
    """Write trial.csv and analysis.toml, the second with a byte order mark, and return `directory`."""
    events.to_frame().to_csv(directory / "trial.csv", index=False)
    (directory / "analysis.toml").write_text(text, "utf-8-sig")
    return directory


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])
