"""Rendering of a report as HTML or as a Word document."""

import base64
import io
import re

import docx
import jinja2
import numpy as np
from docx.document import Document as WordFile
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Pt, RGBColor
from docx.table import Table as WordTable
from docx.text.paragraph import Paragraph as WordParagraph

from gapmed_bayes.reporting.report.document import (
    Document,
    Heading,
    Illustration,
    Images,
    Items,
    Paragraph,
    ReportBlock,
    Table,
)

# An A4 page, in centimetres.
_PAGE_WIDTH, _PAGE_HEIGHT, _MARGIN, _MAX_FIGURE_HEIGHT = 21.0, 29.7, 2.2, 21.0
_TEXT_WIDTH = _PAGE_WIDTH - 2 * _MARGIN
_CHARACTER_WIDTH, _CELL_PADDING = 0.2, 0.45
_WARNING_COLOUR = RGBColor(0xA3, 0x3F, 0x00)
# A number with an interval, an SD or a percentage, which HTML wraps only on a narrow screen.
_ESTIMATE_PATTERN = re.compile(r"[-+\de.,]+ \([-+\de.%]+( to [-+\de.]+)?\)")
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def render_html(document: Document, images: Images) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gapmed_bayes.reporting.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.tests["estimate"] = lambda text: bool(_ESTIMATE_PATTERN.fullmatch(text))
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html").render(document=document, images=images).encode()


def render_docx(document: Document, images: Images) -> bytes:
    file = _create_word_file(document.title)
    file.add_heading(_clean_xml_text(document.title), 0)
    contents = "; ".join(section.title for section in document.sections)
    file.add_paragraph(f"Contents: {contents}.", "Note")
    for section in document.sections:
        file.add_heading(section.title, 1)
        for block in section.blocks:
            _add_block(file, block, images)
    file.save(buffer := io.BytesIO())
    return buffer.getvalue()


def _create_word_file(title: str) -> WordFile:
    """Return an empty A4 Word file with the report's styles and its `title` property."""
    file = docx.Document()
    properties, page = file.core_properties, file.sections[0]
    properties.title = _clean_xml_text(title)[:255]
    properties.author = ""
    properties.comments = ""
    page.page_width = Cm(_PAGE_WIDTH)
    page.page_height = Cm(_PAGE_HEIGHT)
    page.left_margin = page.right_margin = page.top_margin = page.bottom_margin = Cm(_MARGIN)
    _add_page_number(page.footer.paragraphs[0])

    normal, caption = file.styles["Normal"], file.styles["Caption"]
    normal.font.name = "Calibri"
    normal.font.size = Pt(10.5)
    caption.font.color.rgb = RGBColor(0, 0, 0)
    caption.font.bold = False
    caption.paragraph_format.space_before = Pt(10)
    file.styles["Title"].font.size = Pt(20)
    for name, space_before, space_after in (("Note", 4, 10), ("Table Text", 2, 2)):
        style = file.styles.add_style(name, normal.type)
        style.base_style = normal
        style.font.size = Pt(9)
        style.paragraph_format.space_before = Pt(space_before)
        style.paragraph_format.space_after = Pt(space_after)
        style.paragraph_format.line_spacing = 1
    return file


def _add_page_number(paragraph: WordParagraph) -> None:
    """Add a centred PAGE field, for which python-docx has no API."""
    paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER
    paragraph._p.append(OxmlElement("w:fldSimple", {qn("w:instr"): "PAGE"}))


def _add_block(file: WordFile, block: ReportBlock, images: Images) -> None:
    match block:
        case Heading():
            file.add_heading(_clean_xml_text(block.text), 2)
        case Paragraph():
            _add_text(file, block.text, "Note" if block.tone == "note" else "Normal", block.tone == "warning")
        case Items():
            if block.heading:
                file.add_heading(block.heading, 3)
            for item in block.items:
                _add_text(file, item, "List Number" if block.numbered else "List Bullet", block.tone == "warning")
        case Illustration():
            image = images[block.drawing]
            width = min(_TEXT_WIDTH, _MAX_FIGURE_HEIGHT / image.aspect_ratio)
            paragraph = file.add_paragraph()
            paragraph.add_run().add_picture(io.BytesIO(image.png), width=Cm(width))
            paragraph.paragraph_format.keep_with_next = True
            paragraph.paragraph_format.space_after = Pt(0)
            file.add_paragraph(_clean_xml_text(block.caption), "Caption")
        case Table():
            caption = file.add_paragraph(style="Caption")
            caption.add_run(_clean_xml_text(block.caption)).bold = True
            caption.paragraph_format.keep_with_next = True
            caption.paragraph_format.space_after = Pt(4)
            _add_table(file, block)
            file.add_paragraph(_clean_xml_text(block.note), "Note")


def _add_text(file: WordFile, text: str, style: str, is_warning: bool) -> None:
    run = file.add_paragraph(style=style).add_run(_clean_xml_text(text))
    if is_warning:
        run.font.color.rgb = _WARNING_COLOUR


def _add_table(file: WordFile, block: Table) -> None:
    rows = [list(block.cells.columns), *block.rows]
    table = file.add_table(0, len(rows[0]), "Table Grid")
    _set_column_widths(table, rows)
    text_style = file.styles["Table Text"].style_id
    for row_index, texts in enumerate(rows):
        row = table.add_row()
        is_header = row_index == 0
        # python-docx has no API for these properties: keep a row on one page, and repeat the header on each.
        properties = row._tr.get_or_add_trPr()
        properties.append(OxmlElement("w:cantSplit"))
        if is_header:
            properties.append(OxmlElement("w:tblHeader"))
        for cell, text in zip(row.cells, texts, strict=True):
            (paragraph,) = cell.paragraphs
            paragraph._p.style = text_style  # setting it by name would search all the styles for each cell
            if is_header or block.is_short:
                paragraph.paragraph_format.keep_with_next = True
            run = paragraph.add_run(_clean_xml_text(text))
            if is_header or row_index - 1 in block.flagged:
                run.bold = True


def _set_column_widths(table: WordTable, rows: list[list[str]]) -> None:
    """Give each column the width of its longest word, and divide the rest among columns whose cells would wrap.

    Words count up to 20 characters, and cells up to 70.
    """
    _, *body = rows
    longest_word = np.max([[max(map(len, text.split()), default=0) for text in row] for row in rows], axis=0)
    longest_cell = np.max([[len(text) for text in row] for row in body], axis=0, initial=0)
    min_widths = _CELL_PADDING + _CHARACTER_WIDTH * longest_word.clip(max=20)
    extra_lengths = (longest_cell.clip(max=70) - longest_word).clip(min=1)
    widths = min_widths + max(0, _TEXT_WIDTH - min_widths.sum()) * extra_lengths / extra_lengths.sum()
    table.autofit = False
    for column, width in zip(table.columns, widths, strict=True):
        column.width = Cm(width * _TEXT_WIDTH / widths.sum())


def _clean_xml_text(text: str) -> str:
    return _INVALID_XML_CHARACTERS.sub(" ", text)
