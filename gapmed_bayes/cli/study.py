"""`gapmed study` and its TOML files, whose options mirror the Python arguments and are never run as code."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator
from scipy import stats

from gapmed_bayes import Setting, Study, load_fit, paper_setting
from gapmed_bayes.api.analysis import ModelTable
from gapmed_bayes.api.printing import render_csv
from gapmed_bayes.cli.output_directory import OutputDirectory
from gapmed_bayes.core.errors import ModelError, format_unknown_name
from gapmed_bayes.core.options import Options


def _parse_distribution(definition: Any) -> Any:
    """Parse a number, or a SciPy distribution with its arguments, such as { uniform = { loc = 2, scale = 2 } }."""
    if isinstance(definition, int | float):
        return definition
    if not isinstance(definition, dict) or len(definition) != 1:
        raise ModelError(
            "A distribution must be a number, or a table such as { uniform = { loc = 2, scale = 2 } }; "
            f"got {definition!r:.80}."
        )
    ((name, arguments),) = definition.items()
    families = {
        key: family
        for key, family in vars(stats).items()
        if isinstance(family, stats.rv_continuous | stats.rv_discrete)
    }
    if name not in families:
        raise ModelError(format_unknown_name("distribution", name, families))
    try:
        distribution = families[name](**{key: float(value) for key, value in arguments.items()})
        if not abs(distribution.ppf(0.5)) < float("inf"):
            raise ValueError(f"the median is not finite for {arguments}")
    except (TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"The arguments of {name} are not valid: {error}") from None
    return distribution


Distribution = Annotated[Any, BeforeValidator(_parse_distribution)]


class TruthOptions(Options):
    """The [truth] table: a paper setting or a saved fit with optional overrides, or a fully specified setting."""

    setting: str | None = None
    fit: str | None = None
    model: ModelTable | None = None
    values: dict[str, Any] | None = None
    covariates: dict[str, Distribution] | None = None
    censoring: Distribution = None
    time_unit: str | None = None

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        if self.setting is not None and self.fit is not None:
            raise ModelError(f"Give setting or fit, not both; got setting={self.setting!r} and fit={self.fit!r}.")
        is_fully_specified = None not in (self.model, self.values, self.covariates, self.censoring)
        if self.setting is None and self.fit is None and not is_fully_specified:
            raise ModelError("[truth] needs setting, or fit, or all of model, values, covariates and censoring.")
        return self

    def build_setting(self, directory: Path) -> Setting:
        overrides = {name: value for name, value in self if value is not None and name not in ("setting", "fit")}
        if self.fit is not None:
            return load_fit(directory / self.fit).to_setting().replace(**overrides)
        if self.setting is not None:
            return paper_setting(self.setting).replace(**overrides)  # type: ignore[arg-type]
        return Setting(**overrides)


def build_study(table: dict, directory: Path = Path()) -> Study:
    """Return the study that a file's `table` describes. The path of a saved fit is relative to `directory`."""
    options = dict(table)
    truth = options.pop("truth", None)
    if isinstance(truth, str):
        truth = {"setting": truth}
    if not isinstance(truth, dict):
        raise ModelError(f'truth must be a paper setting, such as truth = "I", or a [truth] table; got {truth!r}.')
    return Study(TruthOptions(**truth).build_setting(directory), **options)


def run_study(study: Study, directory: OutputDirectory, scheduler: str | None) -> None:
    """Run `study`, on the Dask `scheduler` if one is given, and write its tables and plot to `directory`."""
    directory.validate_names(["study.csv", "estimates.csv", "power.csv", "study.png"])
    with ExitStack() as stack:
        executor = None
        if scheduler is not None:
            try:
                from distributed import Client
            except ImportError:
                raise ModelError("--scheduler needs Dask. Install the package's dask extra.") from None
            executor = stack.enter_context(Client(scheduler)).get_executor(pure=False)
        result = study.run(directory.path, executor=executor)
    print(result)
    files = {
        "study.csv": render_csv(result.summary()),
        "estimates.csv": render_csv(result.estimates()),
        "power.csv": render_csv(result.power()),
        "study.png": result.plot().to_png(),
    }
    directory.write_files(files)
    print(f"\nWrote to {directory.path}: {', '.join(files)}")
