"""The `gapmed` command. Slow imports are deferred until a command needs them."""

import io
import signal
import sys
from importlib.metadata import version
from pathlib import Path

from cyclopts import App, CycloptsError

from gapmed_bayes.core.errors import DataError, ModelError

app = App(
    name="gapmed",
    help="How much of an exposure's effect on survival passes through recurrent events?",
    version=lambda: version("gapmed-bayes"),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)


@app.command
def run(analysis: Path, /, *, out: Path | None = None) -> None:
    """Fit an analysis file, print the effects, and write the tables, the plot, the fit and the report.

    Parameters
    ----------
    analysis
        A TOML file. Its paths are relative to itself.
    out
        The output directory. By default results/NAME.
    """
    from gapmed_bayes.api.analysis import validate_analysis
    from gapmed_bayes.cli.config import read_analysis
    from gapmed_bayes.cli.output_directory import open_output_directory
    from gapmed_bayes.cli.run import run_analysis

    options = read_analysis(analysis)
    datasets, requests = validate_analysis(options, analysis.parent)
    input_paths = [analysis, *options.list_input_paths(analysis.parent)]
    with open_output_directory(out or Path("results", analysis.stem), "run", input_paths) as directory:
        run_analysis(options, datasets, requests, directory)


@app.command
def check(analysis: Path, /) -> None:
    """Validate an analysis file and describe its data, without fitting. It lists all problems at once."""
    from gapmed_bayes.api.analysis import validate_analysis
    from gapmed_bayes.cli.config import read_analysis

    datasets, _ = validate_analysis(read_analysis(analysis), analysis.parent)
    print(f"{datasets[0]}\n\nNo problems found. Next: gapmed run {analysis}")


@app.command
def init(
    data: Path, /, *, subjects: Path | None = None, measurements: Path | None = None, out: Path | None = None
) -> None:
    """Write a commented analysis file from a data file's columns and codes.

    Parameters
    ----------
    data
        A CSV, Excel, Parquet, SAS, Stata, SPSS or R file.
    subjects
        A file with a row for each subject, if the data list only their events.
    measurements
        A file with the values of markers at visits.
    out
        The file to write. By default the data's name with .toml.
    """
    from gapmed_bayes.cli.template import write_template

    write_template(data, out := out or data.with_suffix(".toml"), subjects, measurements)
    print(f"Wrote {out}. Fill it in, then: gapmed check {out}")


@app.command
def study(study: Path, /, *, out: Path | None = None, scheduler: str | None = None) -> None:
    """Run a simulation study. Run it again to resume.

    Parameters
    ----------
    study
        A TOML file.
    out
        The output directory. By default results/NAME.
    scheduler
        The address of a Dask scheduler. By default the replicates run on local processes.
    """
    from gapmed_bayes.cli.config import read_toml
    from gapmed_bayes.cli.output_directory import open_output_directory
    from gapmed_bayes.cli.study import build_study, run_study

    simulation_study = build_study(read_toml(study), study.parent)
    with open_output_directory(out or Path("results", study.stem), "study", [study]) as directory:
        run_study(simulation_study, directory, scheduler)


def main(arguments: list[str] | None = None) -> int:
    """Run the command line, and return the exit status.

    It is 0 on success, 1 for an `OSError`, 2 for invalid arguments, data or models, and 130 if interrupted.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have characters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM must unwind the stack as SIGINT does, or it could leave a temporary copy of the data.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, exit_on_error=False)
    except CycloptsError:  # already printed
        return 2
    except (DataError, ModelError) as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"{error}. No file is left half-written.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. No file is left half-written.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
