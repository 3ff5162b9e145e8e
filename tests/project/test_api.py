"""The public names are a promise: a program that runs today must run on every later release."""

import pathlib
import pkgutil

import api

import jtbe


def test_the_public_signatures_are_pinned():
    """That file may gain a name or an optional argument. What is there must never change."""
    assert api.signatures() == pathlib.Path(__file__).with_name("signatures.txt").read_text()


def test_nothing_else_is_public():
    modules = {f"jtbe.{m.name}" for m in pkgutil.iter_modules(jtbe.__path__) if m.name[0] != "_"}
    assert modules == set(api.MODULES[1:])
    assert {name for name in dir(jtbe) if name[0] != "_"} <= set(jtbe.__all__)


def test_the_reference_is_current():
    assert api.page() == api.PAGE.read_text(), "Run python scripts/api.py"
