import html
import re
from dataclasses import replace

import docx
import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.api import reporting
from gapmed_bayes.data.follow_up import Labels
from gapmed_bayes.diagnostics.results import CheckResult, make_skipped_result
from gapmed_bayes.reporting.report import rendering
from gapmed_bayes.reporting.report.document import render_image, render_images_and_pdf
from tests.helpers import fit_model, read_event_frame

COUNT_MODEL = gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"))
MARKUP_TEXT = "<script>$x^$&{0}</script>"
MODEL = gm.JointModel("`<b>arm` + x", gm.Terminal("`<b>arm` + x", mediator="count + recent(0.2)"))


@pytest.fixture(scope="module")
def markup_fit(trial):
    rows = trial.to_frame()
    rows = rows.assign(id=[f"SECRET{id}" for id in rows.id], **{"<b>arm": np.where(rows.z, MARKUP_TEXT, "=1+1")})
    labels = Labels(
        columns={"x": "<u>$age$"}, levels={"<b>arm": {"=1+1": "usual care"}}, events={"recurrence": "<q>fall"}
    )
    return fit_model(MODEL, gm.Events(replace(read_event_frame(rows, time_unit="<i>")._data, labels=labels)), draws=25)


@pytest.fixture(scope="module")
def markup_effects(markup_fit):
    return markup_fit.effects("<b>arm", "=1+1", MARKUP_TEXT, times=[1, 2])


@pytest.fixture(scope="module")
def document(markup_fit, markup_effects):
    failure = CheckResult("influence", "fail", "It rests on a few.", pd.DataFrame(), None, "Correct it.", ("SECRET1",))
    skipped_check = make_skipped_result(
        "residuals", "It could not run: Column 'w' is missing for subjects SECRET1, SECRET2. Fill it in."
    )
    checks = gm.Checks([*markup_fit.checks, failure, skipped_check])
    others = [markup_fit.effects("<b>arm", "=1+1", MARKUP_TEXT, times=[2], at={"x": x}) for x in (0.2, 0.8)]
    context = reporting.build_report_context([markup_effects, *others], checks, MARKUP_TEXT, randomised=True)
    return reporting.build_report_document(context, [markup_effects.sensitivity("cuts", values=[2], progress=False)])


@pytest.fixture(scope="module")
def images(document):
    return {drawing: render_image(drawing) for drawing in document.drawings}


def test_report_rejects_checks_of_another_fit(fit, effects, trial, tmp_path):
    for checks in (
        fit_model(COUNT_MODEL, trial).checks,
        COUNT_MODEL.prior_predictive(trial, draws=20),
        list(fit.checks)[:1],
    ):
        with pytest.raises(gm.ModelError, match="not of the fit"):
            fit.report(tmp_path / "report.html", effects, checks=checks)


def test_report_escapes_user_text_and_omits_subject_ids(markup_fit, markup_effects, document, images):
    page = rendering.render_html(document, images).decode()
    for text in (
        page,
        markup_effects._repr_html_(),
        markup_fit._repr_html_(),
        markup_fit.checks._repr_html_(),
        markup_fit.events._repr_html_(),
    ):
        assert not re.search("<script|<[biuq]>|SECRET", text)
    assert f"{MARKUP_TEXT} against usual care" in html.unescape(page)
    assert "&lt;q&gt;falls" in page
    assert not re.search(r"(src|href)=\"(?!data:|#)", page)
    for drawing in document.drawings[:2]:
        _, pdf = render_images_and_pdf([drawing])
        assert b"/FontFile2" in pdf
        assert b"/Subtype /Image" not in pdf


def test_report_has_ordered_sections_and_matching_contents(document, images):
    page = rendering.render_html(document, images).decode()
    titles = re.findall("<h2>(.*?)</h2>", page)
    assert titles[:4] == ["Results", "Sensitivity analyses", "Data", "Checks"]
    assert re.findall(r'<a href="#(.*?)">(.*?)</a>', page) == list(
        zip(re.findall('<section id="(.*?)"', page), titles, strict=True)
    )
    for phrase in (
        "Failed: influence",
        "Correct it.",
        "Cross-world",
        "ICH E9(R1)",
        "<td>Access to the data",
        "It was randomised",
    ):
        assert phrase in page
    (guideline,) = next(section.blocks for section in document.sections if "AGReMA" in section.title)
    assert set("; ".join(filter(None, guideline.cells["Answered in"])).split("; ")) <= set(titles)


def test_word_report_has_same_tables_as_html(document, images, markup_effects, tmp_path):
    (tmp_path / "report.docx").write_bytes(rendering.render_docx(replace(document, title=f"{MARKUP_TEXT}\x07"), images))
    file, page = docx.Document(tmp_path / "report.docx"), rendering.render_html(document, images).decode()
    tables = [[cell.text for row in table.rows for cell in row.cells] for table in file.tables]
    html_tables = [
        re.findall("<t[hd](?: [^>]*)?>(.*?)</t[hd]>", table_html, re.DOTALL) for table_html in page.split("<table>")[1:]
    ]
    assert tables == [list(map(html.unescape, cells)) for cells in html_tables]
    assert file.paragraphs[0].text.startswith(MARKUP_TEXT)
    assert len(file.inline_shapes) == page.count("<img")
    total = 100 * markup_effects.summary().iloc[-1][["estimate", "lower", "upper"]]
    assert "{:.1f} ({:.1f} to {:.1f})".format(*total) in tables[0]


@pytest.mark.parametrize(
    ("supplement", "expected_message"),
    [(True, "supplement must be the path"), ("s.pdf", "supplement must end in"), ("report.html", "another file name")],
)
def test_report_rejects_invalid_supplement(
    markup_fit, markup_effects, tmp_path, monkeypatch, supplement, expected_message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gm.ModelError, match=expected_message):
        markup_fit.report(tmp_path / "report.html", markup_effects, supplement=supplement)
    assert list(tmp_path.iterdir()) == []


def test_report_selects_format_by_suffix(markup_fit, markup_effects, tmp_path):
    with pytest.raises(gm.ModelError, match=r"must end in \.html or \.docx; got '\.pdf'"):
        markup_fit.report(tmp_path / "report.pdf", markup_effects, checks=markup_fit.checks)
    supplement = tmp_path / "extra.html"
    markup_fit.report(tmp_path / "report.DOCX", markup_effects, checks=markup_fit.checks, supplement=supplement)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["extra.html", "report.DOCX"]
    assert "<h1>Supplement: " in supplement.read_text("utf-8")
    assert docx.Document(tmp_path / "report.DOCX").tables
