"""Sphinx configuration. The source directory is the repository, so that links work both here and on GitHub."""

import inspect
import re
from importlib import metadata
from pathlib import Path

from sphinx.util import logging

import gapmed_bayes
from gapmed_bayes.api.printing import Printable

project = "gapmed_bayes"
release = metadata.version("gapmed-bayes")
root_doc = "docs/index"
include_patterns = ["docs/*.md", "docs/generated/*.rst", "notebooks/*.ipynb", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build"]
# The path is absolute, because autosummary would look for it in the source directory.
templates_path = [str(Path(__file__).with_name("_templates"))]
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
    "sphinx_copybutton",
]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only, so that the quoted values of options can be copied
nb_execution_mode = "off"  # the tests run the notebooks

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_additional_pages = {"index": "redirect.html"}
html_copy_source = False
html_sidebars = {"docs/index": []}
html_theme_options = {
    "secondary_sidebar_items": ["page-toc"],
    "show_toc_level": 2,
    "footer_start": ["version"],
    "footer_end": [],
}
copybutton_exclude = ".linenos, .gp, .go"


def list_public_members(public_class: type) -> list[str]:
    """Return the methods and properties that a class gets from `api/`. Its other bases are mostly internal."""
    api_bases = [base for base in public_class.__mro__ if base.__module__.startswith("gapmed_bayes.api.")]
    names = {name for base in api_bases for name in vars(base) if not name.startswith("_")} - {"model_config"}
    return sorted(names | {name for name in ("replace", "with_terminal") if hasattr(public_class, name)})


def list_custom_sections(function: object) -> list[str]:
    """Return the headings under which a docstring groups its parameters."""
    headings = re.findall(r"^(.+)\n-{3,}$", inspect.getdoc(function), re.MULTILINE)
    return [heading for heading in headings if heading not in ("Parameters", "Returns", "Examples")]


def link_manual_pages(app, what, name, member, options, lines) -> None:
    """Turn each docs/NAME.md in a docstring into a link to that page."""
    lines[:] = [re.sub(r"\b(docs/[\w-]+)\.md", r":doc:`/\1`", line) for line in lines]


default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
public_classes = dict(inspect.getmembers(gapmed_bayes, inspect.isclass))
autosummary_context = {
    "public_members": {name: list_public_members(each) for name, each in public_classes.items()},
    # Users do not construct results, so their signatures are hidden.
    "result_classes": [name for name, each in public_classes.items() if issubclass(each, Printable)],
}
napoleon_google_docstring = False
napoleon_use_param = False
napoleon_use_ivar = True
napoleon_custom_sections = [(heading, "params_style") for heading in list_custom_sections(gapmed_bayes.read_events)]


def validate_reference(app, environment) -> None:
    """Log a warning, which fails the build, if a public name or member has no entry in the reference."""
    members = [f"{name}.{member}" for name, names in autosummary_context["public_members"].items() for member in names]
    documented = environment.domains.python_domain.objects
    if missing := [name for name in (*gapmed_bayes.__all__, *members) if f"gapmed_bayes.{name}" not in documented]:
        logging.getLogger(__name__).warning("The reference lacks %s. Add it to docs/reference.md.", ", ".join(missing))


def setup(app) -> None:
    app.connect("env-check-consistency", validate_reference)
    app.connect("autodoc-process-docstring", link_manual_pages)
