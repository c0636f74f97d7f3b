"""A whole analysis as options, one class for each table of an analysis file, and its validation without fitting."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import pandas as pd
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from gapmed_bayes.api.events import Events, get_follow_up
from gapmed_bayes.api.fit import Fit
from gapmed_bayes.api.model import JointModel
from gapmed_bayes.core.errors import ModelError, collect_errors, enforce_limit, format_unknown_name
from gapmed_bayes.core.formatting import format_toml_value
from gapmed_bayes.core.options import Level, Levels, Names, Numbers, Options, Seed, ensure_list, omit_keys
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.data import datasets, reading
from gapmed_bayes.data.conditions import make_ranges
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE, FollowUp
from gapmed_bayes.data.layouts.options import Layout, Ties
from gapmed_bayes.data.layouts.rows import ENTRY_TIME, PRIOR_RECURRENCES
from gapmed_bayes.data.measurements import format_entry_column
from gapmed_bayes.data.readers.sources import FileOptions, read_table
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.diagnostics.sensitivity import Assumption, SensitivityRequest, build_variants
from gapmed_bayes.effects.data_support import resolve_request
from gapmed_bayes.effects.request import Request, Scale, list_subgroup_columns
from gapmed_bayes.effects.summaries import mark_request_subset
from gapmed_bayes.inference.fitting import prepare_fit
from gapmed_bayes.inference.posterior import FitOptions
from gapmed_bayes.model.design_builder import list_model_columns
from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.process_defaults import add_declared_processes
from gapmed_bayes.model.resolved_model import ResolvedModel
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.reporting.arms import MAX_LEVEL_COUNT
from gapmed_bayes.storage import fit_format

# The [model] table has the options of `JointModel`. Here a missing option is a `ModelError`, not a `TypeError`.
ModelTable = Spec


class BundledSource(Options):
    """A [data] table that names a public data set."""

    dataset: str
    ties: Ties | None = None
    tie_window: float = 0.0
    reference_levels: dict[str, Level] = Field(default_factory=dict)


class FileSource(Layout):
    """A [data] table that names files. Several files are imputations of the same events."""

    file: Annotated[Names, Field(min_length=1)]
    subjects: str | None = None
    measurements: str | None = None


def _index_cuts_by_column(subgroups: Any) -> dict[str, Any]:
    """Return each column's cuts, from a list of column names and tables of cuts. A name alone has no cuts."""
    cuts_by_column: dict[str, Any] = {}
    for item in ensure_list(subgroups):
        if not isinstance(item, str | dict):
            raise ModelError(f"Expected a column's name, or its cuts, as in {{ age = 65 }}; got {item!r:.80}.")
        for name, cuts in (item if isinstance(item, dict) else {item: ()}).items():
            if cuts_by_column.setdefault(name, cuts) != cuts:
                raise ModelError(
                    f"{name!r} is listed twice. Give all its cuts in one list, as in {{ age = [50, 65] }}."
                )
    return cuts_by_column


class EffectsTable(Request):
    """The [effects] table. The first comparison and scale are the main ones.

    `subgroups` maps each column to the values at which to cut it. Without cuts, each level is a subgroup.
    """

    comparison: Annotated[Levels, Field(min_length=1)]  # type: ignore[assignment]
    scale: Annotated[tuple[Scale, ...], BeforeValidator(ensure_list), Field(min_length=1)] = ("survival",)  # type: ignore[assignment]
    subgroups: Annotated[dict[str, Numbers], BeforeValidator(_index_cuts_by_column)] = Field(default_factory=dict)
    population: str | None = None
    paths: str | None = None

    @model_validator(mode="after")
    def _validate_subgroups(self) -> Self:
        for name in self.subgroups:
            if name in (self.exposure, *(self.at or ()), *(self.subset or ())):
                raise ModelError(f"subgroups has {name!r}, which is the exposure or is in at or subset. Remove it.")
        return self


class ReportOptions(Options):
    """The [report] table. If `randomised` is not given, only a bundled trial's treatment counts as randomised."""

    title: str | None = None
    all_checks: bool = True
    randomised: bool | None = None
    timelines: bool = False
    supplement: bool = False


# `true` selects the default values.
Variants = Annotated[Levels | None, BeforeValidator(lambda value: None if value is True else value)]


class SensitivityOptions(Options):
    """The [sensitivity] table, with the values to try for each assumption."""

    frailty: Variants = ()
    mediator: Variants = ()
    confounding: Variants = ()
    cuts: Variants = ()
    acute: Variants = ()
    dropout: Variants = ()

    model_config = ConfigDict(allow_inf_nan=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_disabled(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: values for name, values in value.items() if values is not False}

    @property
    def requested(self) -> dict[Assumption, Any]:
        """The values of each enabled analysis, by assumption. None selects the defaults."""
        return {
            assumption: getattr(self, assumption)
            for assumption in get_args(Assumption)
            if getattr(self, assumption) != ()
        }


def _parse_source(value: Any) -> FileSource | BundledSource:
    if not isinstance(value, dict):
        raise ModelError(f"Expected a [data] table with file or dataset; got {value!r:.80}.")
    return BundledSource(**value) if "dataset" in value else FileSource(**value)


class Analysis(Options):
    """The contents of an analysis file. docs/command-line.md describes each table."""

    seed: Seed | None = None
    data: Annotated[FileSource | BundledSource, BeforeValidator(_parse_source)]
    model: ModelTable
    fit: FitOptions = Field(default_factory=FitOptions)
    effects: EffectsTable
    sensitivity: SensitivityOptions = Field(default_factory=SensitivityOptions)
    report: ReportOptions = Field(default_factory=ReportOptions)

    @property
    def fit_options(self) -> FitOptions:
        """The fit options, with the file's top-level seed unless they have their own."""
        return self.fit if self.fit.seed is not None else self.fit.replace(seed=self.seed)

    def build_model(self, events: Events) -> JointModel:
        """Return the model for `events`, whose time-varying terms and arms are those of the effects' exposure."""
        if self.model.exposure not in (None, self.effects.exposure):
            raise ModelError(
                f"model.exposure is {self.model.exposure!r}, and effects.exposure is {self.effects.exposure!r}. "
                "Remove model.exposure."
            )
        model = add_declared_processes(self.model, get_follow_up(events))
        needs_exposure = model.depends_on_exposure or self.fit.missing == "impute"
        exposure = self.effects.exposure if needs_exposure else model.exposure
        return JointModel(**dict(self.model.replace(exposure=exposure)))

    def list_input_paths(self, directory: Path) -> list[Path]:
        """Return the paths of the files that the analysis reads. Their names are relative to `directory`."""
        data_files = (
            [*self.data.file, self.data.subjects, self.data.measurements] if isinstance(self.data, FileSource) else []
        )
        return [directory / name for name in (*data_files, self.effects.population, self.effects.paths) if name]

    def load_datasets(self, directory: Path) -> list[FollowUp]:
        """Return the data, one set for each imputation. File names are relative to `directory`."""
        if isinstance(self.data, BundledSource):
            return [datasets.read_dataset(self.data.dataset, **omit_keys(dict(self.data), "dataset"))]
        layout = omit_keys(dict(self.data), "file")
        layout |= {option: directory / layout[option] for option in ("subjects", "measurements") if layout[option]}
        return [reading.read_follow_up(directory / name, Layout(**layout)) for name in self.data.file]

    def build_main_request(self, directory: Path) -> Request:
        """Return the request for the first comparison and scale. File names are relative to `directory`."""
        files = {name: getattr(self.effects, name) for name in ("population", "paths")}
        options = FileOptions()
        if isinstance(self.data, FileSource):
            options = FileOptions(
                numeric=self.data.numeric, categorical=self.data.categorical, na_text=self.data.na_text
            )
        tables = {
            name: read_table(directory / file, options, "id").frame for name, file in files.items() if file is not None
        }
        if "id" in tables.get("population", ()):
            tables["population"] = tables["population"].set_index("id")
        main = omit_keys(dict(self.effects), "subgroups")
        main |= {"comparison": self.effects.comparison[0], "scale": self.effects.scale[0]}
        return Request(**main | tables)

    def list_requests(self, main: Request, data: FollowUp) -> list[Request]:
        """Return a request for each scale and comparison, for all subjects and for each subgroup.

        `main` is the result of `build_main_request`, and comes first.
        """
        subsets = [main.subset]
        for name, cuts in self.effects.subgroups.items():
            subgroups = _list_subgroups(_get_subgroup_column(name, main, data), cuts)
            subsets += [(main.subset or {}) | {name: (subgroup,)} for subgroup in subgroups]
        scales = dict.fromkeys(self.effects.scale)
        comparisons = dict.fromkeys(self.effects.comparison)
        return [
            main.replace(scale=scale, comparison=comparison, subset=subset)
            for scale, comparison, subset in product(scales, comparisons, subsets)
        ]


def _get_subgroup_column(name: str, main: Request, data: FollowUp) -> pd.Series:
    """Return the column `name` for the population of the `main` request."""
    if main.population is None:
        intervals = data.covariates.select_columns([name])
        if intervals.varying_columns:
            raise ModelError(f"subgroups needs columns that are constant within subjects; got time-varying {name!r}.")
        return intervals.table[name][mark_request_subset(data, main)]
    if name not in main.population:
        raise ModelError(f"subgroups: {format_unknown_name('column of the population', name, main.population)}")
    return main.population[name]


def _list_subgroups(column: pd.Series, cuts: tuple[float, ...]) -> list:
    """Return the ranges between the `cuts`, or else the levels of `column`. Each must have subjects."""
    name = str(column.name)
    subgroups = make_ranges(cuts) if cuts else list_levels(column)
    if not 2 <= len(subgroups) <= MAX_LEVEL_COUNT:
        advice = ""
        if not cuts and is_numeric(column) and len(subgroups) > MAX_LEVEL_COUNT:
            advice = (
                f" To cut it at a value, write subgroups = [{{ {format_toml_value(name)} = {column.median():g} }}]."
            )
        raise ModelError(
            f"subgroups needs columns with 2 to {MAX_LEVEL_COUNT} levels; got {name!r} with {len(subgroups)}.{advice}"
        )
    for subgroup in subgroups if cuts else ():
        if not subgroup.mark_values(column).any():
            raise ModelError(
                f"subgroups: No subject has {subgroup.format_inequality(name)}. Its values are from {column.min():g} "
                f"to {column.max():g}. Move or remove a cut."
            )
    return subgroups


def validate_analysis(analysis: Analysis, directory: Path) -> tuple[list[Events], list[dict[str, Any]]]:
    """Read the data of an analysis, and raise one error with every problem that is detectable without fitting.

    Parameters
    ----------
    analysis : `Analysis`
        The options to validate.
    directory : pathlib.Path
        The directory to which its file names are relative.

    Returns
    -------
    datasets : list of Events
        The data, one set for each imputation.
    requests : list of dict
        The arguments of each call of `Fit.effects`. The first gives the main result.
    """
    with collect_errors() as attempt, show_progress(True) as progress:
        progress("Reading the data", 0)
        datasets = attempt(analysis.load_datasets, directory)
        request = attempt(analysis.build_main_request, directory)
        if datasets is None and isinstance(source := analysis.data, FileSource):
            # The rows are invalid, but the formulas can still be validated against the columns.
            options = source.replace(sheet=source.subjects_sheet or source.sheet)
            table = attempt(read_table, directory / (source.subjects or source.file[0]), options, source.id)
            if table is not None:
                derived_columns = [ENTERED_IN_EPISODE] if source.has_episodes else []
                derived_columns += [ENTRY_TIME, PRIOR_RECURRENCES] if source.late_entry == "restart" else []
                derived_columns += map(format_entry_column, source.markers)
                attempt(list_model_columns, analysis.model, list(dict.fromkeys([*table.frame, *derived_columns])))
        if datasets and (prepared := attempt(_prepare_validation_fit, analysis, datasets)):
            model, (data, *_) = prepared
            if request and attempt(resolve_request, model.design, data, request):
                requests = attempt(analysis.list_requests, request, data) or []
                for other in requests[1:]:
                    attempt(resolve_request, model.design, data, other)
            for assumption, values in analysis.sensitivity.requested.items():
                attempt(_validate_variants, analysis, model.user_spec, data, assumption, values)
    return [Events(data) for data in datasets], [dict(request) for request in requests]


def encode_fit(fit: Fit, requests: Sequence[Mapping[str, Any]]) -> bytes:
    """Return the file that `Fit.save` writes, with the columns that define the subgroups.

    Parameters
    ----------
    fit : Fit
        The fit to save.
    requests : sequence of mapping
        The requests from `validate_analysis`.

    Returns
    -------
    bytes
        The contents of the file.
    """
    columns = list_subgroup_columns(Request(**request) for request in requests)
    return fit_format.encode_fit(fit._posteriors, columns)


def _prepare_validation_fit(analysis: Analysis, datasets: list[FollowUp]) -> tuple[ResolvedModel, Sequence[FollowUp]]:
    """Resolve the model on the data. Two imputations show whatever more of them would."""
    options = analysis.fit_options
    model, prepared = prepare_fit(analysis.build_model(Events(datasets[0])), datasets, options.replace(imputations=2))
    if prepared[0].imputed:
        enforce_limit("posterior draws", options.imputations * options.chains * options.draws)
    return model, prepared


def _validate_variants(analysis: Analysis, model: Spec, data: FollowUp, assumption: str, values: tuple | None) -> None:
    """Validate against `data` the variants that the file lists. An invalid default variant is reported in the run."""
    with collect_errors(f"sensitivity: {assumption}: ") as attempt:
        request = attempt(lambda: SensitivityRequest(to=assumption, values=values))
        specs = attempt(build_variants, model, request) if request else None
        for spec in specs.values() if specs and values else ():
            attempt(prepare_fit, spec, [data], analysis.fit_options)
