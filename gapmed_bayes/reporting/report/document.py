"""A report's blocks and figures, and the context that its sections are built from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import pandas as pd
from matplotlib.layout_engine import ConstrainedLayoutEngine

from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.diagnostics.refits import RefitResult
from gapmed_bayes.diagnostics.results import CheckResult
from gapmed_bayes.diagnostics.sensitivity import Sensitivity
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.request import Request, list_subgroup_columns
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting.plots import style
from gapmed_bayes.reporting.plots.style import Figure

_DPI = 200

Tone = Literal["plain", "answer", "warning", "finding", "note"]
_MAX_SHORT_TABLE_ROWS = 16

# Section titles, which are also used in cross-references.
RESULTS_TITLE = "Results"
SENSITIVITY_TITLE = "Sensitivity analyses"
DATA_TITLE = "Data"
CHECKS_TITLE = "Checks"
OTHER_EFFECTS_TITLE = "Subgroups, other comparisons and other scales"
ESTIMAND_TITLE = "Estimand and assumptions"
METHODS_TITLE = "Methods"
MODEL_TITLE = "Model and parameters"
SENSITIVITY_DETAILS_TITLE = "Details of the sensitivity analyses"
CHECK_PLOTS_TITLE = "Plots of the checks that did not fail"
GUIDELINE_TITLE = "Reporting guideline (AGReMA)"
VERSIONS_TITLE = "Versions and seed"


@dataclass(frozen=True, eq=False)
class Drawing:
    """A figure that is drawn on demand. `name` is the stem of its PDF file, which several drawings can share."""

    name: str
    draw: Callable[[], Figure]


class Image(NamedTuple):
    """A rendered figure."""

    png: bytes
    aspect_ratio: float  # height over width


type Images = Mapping[Drawing, Image]


def render_image(drawing: Drawing) -> Image:
    return _convert_to_image(_draw_with_fixed_layout(drawing))


def render_images_and_pdf(drawings: Sequence[Drawing]) -> tuple[list[Image], bytes]:
    """Return an image of each drawing, and one PDF with a page for each."""
    figures = [_draw_with_fixed_layout(drawing) for drawing in drawings]
    return [_convert_to_image(figure) for figure in figures], style.render_pdf(figures)


def _draw_with_fixed_layout(drawing: Drawing) -> Figure:
    """Draw the figure and freeze its layout, so that the layout is not computed again for each format."""
    figure = drawing.draw()
    figure.set_dpi(_DPI)
    if isinstance(layout := figure.get_layout_engine(), ConstrainedLayoutEngine):
        layout.set(w_pad=0.1, h_pad=0.06)  # text is a little wider in a PDF than in the pixels laid out here
        style.with_plot_style(layout.execute)(figure)
    figure.set_layout_engine(None)
    return figure


def _convert_to_image(figure: Figure) -> Image:
    return Image(figure.to_png(_DPI), figure.get_figheight() / figure.get_figwidth())


@dataclass(frozen=True)
class Heading:
    """A subheading within a section."""

    text: str


@dataclass(frozen=True)
class Paragraph:
    """A paragraph, whose `tone` selects its style."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Items:
    """A bulleted or numbered list, with an optional heading."""

    items: list[str]
    numbered: bool = False
    heading: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True, eq=False)
class Table:
    """A captioned table whose `cells` hold text. The rows at the indices in `flagged` are highlighted."""

    caption: str
    cells: pd.DataFrame
    note: str = ""
    flagged: tuple[int, ...] = ()

    @property
    def rows(self) -> list[list[str]]:
        return self.cells.to_numpy(str).tolist()

    @property
    def is_short(self) -> bool:
        """Whether the table is short enough to keep on one page."""
        return len(self.cells) <= _MAX_SHORT_TABLE_ROWS


@dataclass(frozen=True, eq=False)
class Illustration:
    """A figure with its caption."""

    caption: str
    drawing: Drawing


ReportBlock = Heading | Paragraph | Items | Table | Illustration


@dataclass(frozen=True, eq=False)
class Section:
    """A titled sequence of blocks."""

    title: str
    blocks: list[ReportBlock]


@dataclass(frozen=True, eq=False)
class Document:
    """A titled sequence of sections."""

    title: str
    sections: list[Section]

    @property
    def drawings(self) -> list[Drawing]:
        blocks = [block for section in self.sections for block in section.blocks]
        return [block.drawing for block in blocks if isinstance(block, Illustration)]

    @property
    def drawings_by_name(self) -> dict[str, list[Drawing]]:
        by_name = defaultdict(list)
        for drawing in self.drawings:
            by_name[drawing.name].append(drawing)
        return dict(by_name)


def number_captions(sections: Iterable[Section], prefix: str = "") -> list[Section]:
    """Return the sections with captions that start with "Table 1." and so on, or "Table S1." for `prefix` "S"."""
    counts: Counter[str] = Counter()

    def number_caption(block: ReportBlock) -> ReportBlock:
        if not isinstance(block, Table | Illustration):
            return block
        kind = "Table" if isinstance(block, Table) else "Figure"
        counts[kind] += 1
        return replace(block, caption=f"{kind} {prefix}{counts[kind]}. {block.caption}")

    return [Section(section.title, [number_caption(block) for block in section.blocks]) for section in sections]


@dataclass(frozen=True, eq=False)
class ReportContext:
    """The fit, effects and check results from which a report is built.

    `curves` are the main `effects` on a fine grid of times. `lasting` are the main effects without the transient
    increase in the hazard after each recurrence. `other_effects` are further effects of the same fit.
    `refits` are shown beside the main effects. `marker_curves` is the table of the markers' observed and fitted
    course, if there are markers. With `has_pending_analyses`, the report will be written again with `sensitivities`.

    Copies made with `replace` share the caches `drawings` and `sections`, so that nothing is computed or drawn twice.
    """

    title: str
    posteriors: Sequence[Posterior]
    effects: EffectDraws
    curves: EffectDraws
    lasting: EffectDraws | None
    other_effects: Sequence[EffectDraws]
    check_results: Sequence[CheckResult]
    randomised: bool
    show_timelines: bool  # whether to draw single subjects' follow-up
    marker_curves: pd.DataFrame | None = None
    refits: Sequence[RefitResult] = ()
    sensitivities: Sequence[Sensitivity] = ()
    has_pending_analyses: bool = False
    sections: dict[str, Section] = field(default_factory=dict)
    drawings: dict[tuple[str, object], Drawing] = field(default_factory=dict)

    @property
    def first_posterior(self) -> Posterior:
        return self.posteriors[0]

    @property
    def data(self) -> FollowUp:
        return self.first_posterior.data

    @property
    def design(self) -> Design:
        return self.first_posterior.design

    @property
    def request(self) -> Request:
        return self.effects.request

    @cached_property
    def labels(self) -> DisplayLabels:
        return DisplayLabels.from_data(self.data).with_randomisation(self.request.exposure, self.randomised)

    @property
    def covariates(self) -> list[str]:
        """The model's columns, except the exposure and the site."""
        return [name for name in self.design.columns if name not in (self.request.exposure, self.design.spec.site)]

    @property
    def subgroup_columns(self) -> list[str]:
        """The data's columns that define a subgroup in any of the effects."""
        return list_subgroup_columns(effects.request for effects in (self.effects, *self.other_effects))

    @property
    def summary_columns(self) -> list[str]:
        """The columns to summarize by arm. The data's other columns are not part of the analysis."""
        return list(dict.fromkeys(map(self.data.covariates.resolve_name, [*self.covariates, *self.subgroup_columns])))

    def make_illustration(
        self, name: str, caption: str, draw: Callable[[], Figure], key: object = None
    ) -> Illustration:
        """Return an illustration whose drawing is cached by `name` and `key`.

        `key` distinguishes figures with the same name, in this context or in a copy.
        """
        if (name, key) not in self.drawings:
            self.drawings[name, key] = Drawing(name, draw)
        return Illustration(caption, self.drawings[name, key])
