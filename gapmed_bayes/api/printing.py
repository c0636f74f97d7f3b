"""Representations of results: text for terminals, HTML for Jupyter, and CSV for files."""

import html
import textwrap

import pandas as pd

from gapmed_bayes.core.errors import escape_controls
from gapmed_bayes.reporting.tables import render_csv, render_html, render_text

__all__ = ["Printable", "format_html_paragraph", "format_plain_text", "render_csv"]


def format_html_paragraph(text: str) -> str:
    """Format text as an HTML paragraph.

    Parameters
    ----------
    text : str
        The text. It is escaped, and its line breaks are kept.

    Returns
    -------
    str
        A `<p>` element.
    """
    return f"<p>{'<br>'.join(map(html.escape, text.splitlines()))}</p>"


def format_plain_text(sections: list[str | pd.DataFrame]) -> str:
    """Format paragraphs and tables for a terminal.

    Parameters
    ----------
    sections : list of str or pandas.DataFrame
        The paragraphs and tables, in order.

    Returns
    -------
    str
        The text, with paragraphs wrapped at 100 columns and control characters escaped.
    """

    def wrap_text(text: str) -> str:
        return "\n".join(
            textwrap.fill(line, 100, break_on_hyphens=False) for line in escape_controls(text).splitlines()
        )

    return "\n\n".join(wrap_text(section) if isinstance(section, str) else render_text(section) for section in sections)


class Printable:
    """Base class of results that display as text in a terminal and as HTML in Jupyter."""

    def _list_sections(self) -> list[str | pd.DataFrame]:
        """Return the paragraphs and tables to display, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return format_plain_text(self._list_sections())

    def _repr_html_(self) -> str:
        return "\n".join(
            format_html_paragraph(section) if isinstance(section, str) else render_html(section)
            for section in self._list_sections()
        )
