"""The code in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jtbe
from support import pages
from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
# test_recipes.py runs these, and checks their results.
LESSONS = [ROOT / "docs/tutorial.md", *ROOT.glob("docs/recipes/*.md")]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if pages.code_of(page) and page not in LESSONS],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page):
    pages.run(page)


def test_each_lesson_has_a_test():
    tests = (ROOT / "tests/project/test_recipes.py").read_text()
    assert [page.name for page in LESSONS if f'{page.name}"' not in tests] == []


def test_the_site_includes_each_example():
    text = "".join(page.read_text() for page in ROOT.glob("docs/examples/*.md"))
    included = re.findall(r'^--8<-- "(.*)"$', text, re.MULTILINE)
    assert sorted(ROOT / path for path in included) == sorted(ROOT.glob("examples/*.py"))


def test_the_sites_menu_has_every_page():
    menu = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(ROOT / "docs" / name for name in menu) == sorted(ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    if page.is_relative_to(ROOT / "docs"):  # The site has only that folder.
        paths = [(page.parent / target).resolve() for target in targets]
        assert [path for path in paths if not path.is_relative_to(ROOT / "docs")] == []


def test_docstring_examples():
    names = {"jax": jax, "jnp": jnp, "jtbe": jtbe, "nnx": nnx, "optax": optax}
    modules = [module.name for module in pkgutil.walk_packages(jtbe.__path__, "jtbe.")]
    results = [
        doctest.testmod(importlib.import_module(module), globs=names)
        for module in modules
        if not module.endswith("._cuda")
    ]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0


def test_the_pages_on_internals_name_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text() + (ROOT / "docs/extending.md").read_text()
    paths = re.findall(r"`([\w/]+/\w+\.(?:py|h|cc|cu|txt))`", text)
    assert len(paths) > 50
    roots = ROOT, ROOT / "jtbe/_src"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
