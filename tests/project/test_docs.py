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
from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    exec(compile(code_of(page), page, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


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


def test_the_architecture_page_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+/\w+\.(?:py|h|cc|cu|txt))`", text)
    assert len(paths) > 50
    roots = ROOT, ROOT / "jtbe/_src"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
