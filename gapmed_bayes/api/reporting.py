"""Assembly and rendering of a fit's report, and of its supporting files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from gapmed_bayes.api.effects import Effects
from gapmed_bayes.api.results import Checks, Sensitivity
from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.options import ensure_list
from gapmed_bayes.core.parallel import map_tasks
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.data.conditions import format_condition
from gapmed_bayes.diagnostics.marker_course import tabulate_marker_curves
from gapmed_bayes.reporting import arms, narrative, tables
from gapmed_bayes.reporting.report import outline, rendering
from gapmed_bayes.reporting.report.document import (
    Document,
    Drawing,
    Image,
    ReportContext,
    render_image,
    render_images_and_pdf,
)

_DRAWING = "Drawing figures"
_RENDERERS = {
    ".html": rendering.render_html,
    ".htm": rendering.render_html,
    "": rendering.render_html,
    ".docx": rendering.render_docx,
}


class ReportBundle:
    """A report in every format, with its figures, its supporting tables and the saved fit.

    Parameters
    ----------
    effects : sequence of Effects
        Effects of one fit. The first is the main result.
    checks : Checks
        The checks to report.
    title, randomised, timelines
        As in `Fit.report`.
    """

    def __init__(
        self, effects: Sequence[Effects], checks: Checks, *, title: str | None, randomised: bool | None, timelines: bool
    ) -> None:
        self._effects = effects
        self._context = build_report_context(effects, checks, title, randomised, timelines)
        self._images: dict[Drawing, Image] = {}

    def tabulate_arms(self) -> pd.DataFrame:
        """Return the data by arm, with the model's covariates and the subgroup columns, in the data's own names."""
        context = self._context
        table = arms.summarize_arms(context.data, context.request.exposure, context.summary_columns, labelled=False)
        return table.reset_index(names="quantity")

    def get_marker_curves(self) -> pd.DataFrame | None:
        """Return the table of the markers' observed and fitted course, or None if there are no markers."""
        return self._context.marker_curves

    def tabulate_effects(self) -> pd.DataFrame:
        """Return the summaries of all the effects, keyed by scale, comparison and subgroup."""
        return pd.concat([_prepend_columns(_get_key_columns(each), each.summary()) for each in self._effects])

    def tabulate_contrasts(self) -> pd.DataFrame | None:
        """Return the contrasts between arms and between subgroups, or None if there are none."""
        by_draws = {each._effect_draws: each for each in self._effects}
        contrasts = []
        for pair in tables.select_contrast_pairs(list(by_draws)):
            first, second = (by_draws[effect_draws] for effect_draws in pair)
            against = {f"against_{name}": value for name, value in _get_key_columns(second).items() if name != "scale"}
            contrasts.append(_prepend_columns(_get_key_columns(first) | against, first.contrast(second).summary()))
        return pd.concat(contrasts) if contrasts else None

    def render_documents(
        self, report_path: Path, supplement_path: Path | None, analyses: Sequence[Sensitivity]
    ) -> dict[Path, bytes]:
        """Render the report, and any supplement, in the formats of their paths' suffixes.

        Parameters
        ----------
        report_path, supplement_path : pathlib.Path
            The paths from `validate_paths`.
        analyses : sequence of Sensitivity
            Sensitivity analyses of the same fit.

        Returns
        -------
        dict of pathlib.Path to bytes
            The contents of each file.
        """
        documents = {report_path: build_report_document(self._context, ensure_list(analyses))}
        if supplement_path is not None:
            documents[supplement_path] = outline.build_supplement(self._context)
        drawings = [drawing for document in documents.values() for drawing in document.drawings]
        with show_progress(self._effects[0]._progress) as progress:
            images = dict(zip(drawings, map_tasks(render_image, drawings, None, progress, _DRAWING), strict=True))
        return {path: _RENDERERS[path.suffix.lower()](document, images) for path, document in documents.items()}

    def render_files(self, analyses: Sequence[Sensitivity] = (), *, is_final: bool = True) -> dict[str, bytes]:
        """Render the reports and the figures. A later call draws only the figures that are new.

        Parameters
        ----------
        analyses : sequence of Sensitivity, optional
            Sensitivity analyses of the main effects.
        is_final : bool, default True
            Whether there will be no later call with more `analyses`. If False, their overview is not drawn.

        Returns
        -------
        dict of str to bytes
            The contents of report.html, report.docx, effects.png and each new figure's PDF file, by file name.
        """
        document = build_report_document(replace(self._context, has_pending_analyses=not is_final), analyses)
        files = self._render_with_figures("report", document)
        return files | {"effects.png": self._images[document.drawings_by_name["effects"][0]].png}

    def render_supplement_files(self) -> dict[str, bytes]:
        """Return the contents of supplement.html, supplement.docx and the PDF file of their figures, by file name."""
        return self._render_with_figures("supplement", outline.build_supplement(self._context))

    def _render_with_figures(self, stem: str, document: Document) -> dict[str, bytes]:
        """Return `document` in both formats, and the PDF file of each figure that was not drawn before."""
        by_name = document.drawings_by_name
        new_names = [name for name, drawings in by_name.items() if not self._images.keys() >= set(drawings)]
        with show_progress(self._effects[0]._progress) as progress:
            rendered = map_tasks(render_images_and_pdf, [by_name[name] for name in new_names], None, progress, _DRAWING)
        pdfs = {}
        for name, (images, pdf) in zip(new_names, rendered, strict=True):
            self._images.update(zip(by_name[name], images, strict=True))
            pdfs[f"{name}.pdf"] = pdf
        return {stem + suffix: _RENDERERS[suffix](document, self._images) for suffix in (".html", ".docx")} | pdfs


def _get_key_columns(effects: Effects) -> dict[str, object]:
    """Return the scale, comparison and subgroup that identify `effects`, in the data's own names."""
    request = effects._effect_draws.request
    groups = [format_condition(name, values) for name, values in (request.subset or {}).items()]
    return {"scale": request.scale, "comparison": request.comparison, "subgroup": " and ".join(groups) or "all"}


def _prepend_columns(constants: dict[str, object], table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(constants, table.index).join(table)


def validate_paths(path: str | os.PathLike, supplement: str | os.PathLike | None) -> tuple[Path, Path | None]:
    """Return the paths of a report and of any supplement, or raise a `ModelError` if one cannot be written.

    Parameters
    ----------
    path, supplement : str or os.PathLike
        As in `Fit.report`.

    Returns
    -------
    tuple of pathlib.Path
        The two paths. The second is None if `supplement` is.
    """

    def validate_path(parameter: str, value: object) -> Path:
        if not isinstance(value, str | os.PathLike):
            raise ModelError(f"{parameter} must be the path of an .html or .docx file; got {value!r}.")
        if (suffix := Path(value).suffix).lower() not in _RENDERERS:
            raise ModelError(
                f"{parameter} must end in .html or .docx; got {suffix!r}. "
                "For a PDF, print the HTML file from a browser."
            )
        return Path(value)

    report_path = validate_path("path", path)
    if supplement is None:
        return report_path, None
    supplement_path = validate_path("supplement", supplement)
    if supplement_path.resolve() == report_path.resolve():
        raise ModelError(f"supplement and path are both {str(path)!r}. Give the supplement another file name.")
    return report_path, supplement_path


def build_report_context(
    effects: Sequence[Effects], checks: Checks, title: str | None, randomised: bool | None, timelines: bool = False
) -> ReportContext:
    """Collect the inputs of a report, except the sensitivity analyses.

    Parameters
    ----------
    effects : sequence of Effects
        Effects of one fit. The first is the main result.
    checks : Checks
        The checks to report.
    title : str or None
        The title of the report. None selects the default.
    randomised : bool or None
        Whether the exposure was randomised. None means only the treatment of a trial from `load_dataset`.
    timelines : bool
        Whether to plot individual subjects' follow-up.

    Returns
    -------
    `ReportContext`
        The inputs of the report.
    """
    main, *others = effects
    request = main._effect_draws.request
    randomised = narrative.is_randomised(request, main._labels.with_randomisation(request.exposure, randomised))
    marker_curves, default_title = None, "Mediation through recurrent events"
    if main._required_posteriors[0].design.markers:
        default_title += " and markers"
        with show_progress(main._progress) as progress:
            marker_curves = tabulate_marker_curves(main._required_posteriors, main._level, progress)
    return ReportContext(
        title=default_title if title is None else title,
        posteriors=main._required_posteriors,
        effects=main._effect_draws,
        curves=main._curve_draws,
        lasting=main._persistent_draws,
        other_effects=[each._effect_draws for each in others],
        check_results=checks,
        randomised=randomised,
        show_timelines=timelines,
        marker_curves=marker_curves,
        refits=[refit._result for refit in main.refits()],
    )


def build_report_document(context: ReportContext, analyses: Sequence[Sensitivity]) -> Document:
    """Build the format-independent document of a report.

    Parameters
    ----------
    context : `ReportContext`
        The inputs of the report.
    analyses : sequence of Sensitivity
        Sensitivity analyses of the same fit.

    Returns
    -------
    `Document`
        The document to render.
    """
    if any(analysis._posteriors is not context.posteriors for analysis in analyses):
        raise ModelError("sensitivity has an analysis of another fit. Pass results of the main effects' sensitivity().")
    return outline.build_document(replace(context, sensitivities=[analysis._result for analysis in analyses]))
