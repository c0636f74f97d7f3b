"""Tests of the documentation: its pages, the notebooks and the docstring examples."""

import annotationlib
import doctest
import inspect
import re
import runpy
import tomllib
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import gapmed_bayes as gm
from gapmed_bayes.api.printing import Printable
from gapmed_bayes.cli.config import Analysis
from gapmed_bayes.cli.study import build_study
from gapmed_bayes.core.errors import LIMITS
from gapmed_bayes.core.options import Options
from tests.helpers import allow_fit_warning

ROOT = Path(__file__).parents[1]
DOC_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOAD_PATTERN = r"load_dataset\(\W+(hfaction|readmission|colorectal|colorectal_sizes)\b"


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@allow_fit_warning
@pytest.mark.slow
@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)
def test_docs_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not re.search(DOWNLOAD_PATTERN, "".join(extract_code_blocks(page, "python")))
    exec("\n".join(extract_code_blocks(page, "python")), {})
    for table in map(tomllib.loads, extract_code_blocks(page, "toml")):
        assert (build_study(table) if "truth" in table else Analysis(**table)).effects.times


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub("[',]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_parameter_names(member):
    """Return the parameters that users can pass. A class of options takes its fields as keywords."""
    if isinstance(member, type) and issubclass(member, Printable | Exception):
        return []
    if isinstance(member, type) and issubclass(member, Options):
        return list(member.model_fields)
    parameters = inspect.signature(member, annotation_format=annotationlib.Format.STRING).parameters.values()
    return [each.name for each in parameters if each.name != "self" and each.kind is not each.VAR_KEYWORD]


@pytest.mark.parametrize("name", gm.__all__)
def test_reference_documents_every_member_and_the_type_of_every_parameter(name):
    public = getattr(gm, name)
    member_names = runpy.run_path(ROOT / "docs/conf.py")["autosummary_context"]["public_members"].get(name, [])
    for member in [public, *(getattr(public, member_name) for member_name in member_names)]:
        docstring = inspect.getdoc(member)
        assert docstring, member
        typed_names = ", ".join(re.findall(r"^\**([\w, ]+) : .+\n    \S", docstring, re.MULTILINE)).split(", ")
        assert not callable(member) or set(list_parameter_names(member)) <= set(typed_names), member


def test_docs_list_every_limit():
    limits_page = (ROOT / "docs/limits.md").read_text("utf-8")
    documented_limits = dict(re.findall(r"\| ([a-z -]+) \| ([\d,]+) \|", limits_page))
    assert documented_limits == {name: f"{limit:,}" for name, limit in LIMITS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_produce_plots(path, tmp_path):
    assert not re.search(DOWNLOAD_PATTERN, path.read_text("utf-8"))
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@allow_fit_warning
@pytest.mark.slow
def test_docstring_examples_run():
    events = gm.load_dataset("hfaction_cpx12")
    model = gm.JointModel("trt")
    fit = model.fit(events, method="laplace", draws=10, seed=1, progress=False)
    effects = fit.effects("trt", 0, 1, times=[1, 2], progress=False)
    namespace = {"gm": gm, "events": events, "model": model, "fit": fit, "effects": effects}
    paths = [path for path in (ROOT / "gapmed_bayes").rglob("*.py") if ">>>" in path.read_text("utf-8")]
    modules = [import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)) for path in paths]
    results = [doctest.testmod(module, extraglobs=namespace) for module in modules]
    assert [result.failed for result in results] == [0] * len(modules)
    assert all(result.attempted for result in results)
