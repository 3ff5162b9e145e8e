"""The public names are a promise: a program that runs today must run on every later release."""

import pathlib
import pkgutil
import re

import signatures

import jtbe
from support.paths import ROOT


def test_the_public_signatures_are_pinned():
    """That file may gain a name or an optional argument. What is there must never change."""
    pinned = pathlib.Path(__file__).with_name("signatures.txt").read_text()
    assert signatures.signatures() == pinned


def test_nothing_else_is_public():
    modules = {f"jtbe.{m.name}" for m in pkgutil.iter_modules(jtbe.__path__) if m.name[0] != "_"}
    assert modules == set(signatures.MODULES[1:])
    assert {name for name in dir(jtbe) if name[0] != "_"} <= set(jtbe.__all__)


def test_the_reference_has_a_page_for_each_module():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"^::: (.*)", text, re.MULTILINE)) == sorted(signatures.MODULES)
