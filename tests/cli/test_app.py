import subprocess
import sys

import pandas as pd

from tests.cli.helpers import ANALYSIS, run_cli


def test_check_validates_sensitivity_options(directory, capsys):
    (directory / "analysis.toml").write_text(ANALYSIS.replace("cuts = [2]", 'mediator = ["count:xx"]\nacute = [-1]'))
    assert run_cli("check", directory / "analysis.toml") == 2
    errors = capsys.readouterr().err
    assert "sensitivity: mediator: Unknown column 'xx'" in errors
    assert "sensitivity: acute: values must be non-negative lags" in errors


def test_check_lists_all_problems_at_once(directory, capsys):
    file = directory / "analysis.toml"
    assert run_cli("check", file) == 0
    assert "400" in capsys.readouterr().out
    file.write_text(ANALYSIS.replace("frailty =", "fraility =").replace("draws", "drws").replace('"count"', '"cnt"'))
    assert run_cli("check", file) == 2
    assert capsys.readouterr().err.count("Did you mean") == 3
    file.write_text(ANALYSIS.replace('"z + x", classes', '"z + xx", classes'))
    rows = pd.read_csv(directory / "trial.csv")
    rows.assign(stop=rows.stop.mask(rows.index == 0, -1), event=rows.event.mask(rows.index == 5, "lost")).to_csv(
        directory / "trial.csv"
    )
    assert run_cli("check", file) == 2
    errors = capsys.readouterr().err
    assert all(problem in errors for problem in ("negative in rows 2", "'lost' in 1 rows", "Unknown column 'xx'"))


def test_help_and_errors_do_not_import_samplers(directory):
    (directory / "analysis.toml").write_text(ANALYSIS.replace('exposure = "z"', 'exposure = "y"'))
    script = (
        "import sys; from gapmed_bayes.cli import main; main(['--help']);"
        f"code = main(['run', {str(directory / 'analysis.toml')!r}]);"
        "print(code, {'pymc', 'pytensor', 'nutpie'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("2 set()\n")
    assert "Traceback" not in result.stderr
