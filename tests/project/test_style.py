"""The package has real types, and the public functions document their arguments and results."""

import ast
import importlib
import inspect
import pkgutil
import re

import pytest
import signatures

from support.paths import ROOT

ENTRIES = [
    entry
    for module in signatures.MODULES
    for entry in signatures.entries(importlib.import_module(module))
    if entry.signature
]


def names_in(annotation):
    """Returns the names that an annotation mentions, even inside quotes or after a module's."""
    return set(re.findall(r"\w+", ast.unparse(annotation)))


def aliases_of_any(trees):
    """Returns `Any`, and every alias that mentions it, directly or through other aliases."""
    aliases = []
    for tree in trees:
        for node in tree.body:
            is_type = isinstance(
                getattr(node, "value", None), ast.Name | ast.Attribute | ast.Subscript | ast.BinOp
            )
            if isinstance(node, ast.Assign | ast.AnnAssign) and is_type:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                aliases.append((ast.unparse(target), names_in(node.value)))
    vague = {"Any"}
    while more := {alias for alias, names in aliases if names & vague} - vague:
        vague |= more
    return vague


def share_of_any(sources):
    """Returns the share of the annotated parameters that mention `Any` or an alias of it."""
    trees = [ast.parse(source) for source in sources]
    vague = aliases_of_any(trees)
    annotations = [
        node.annotation
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.arg) and node.annotation
    ]
    return sum(bool(names_in(annotation) & vague) for annotation in annotations) / len(annotations)


def undocumented_parameters(entry):
    """Returns the parameters that have no item under `Args:` or `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:  .*\n)+)", entry.docstring + "\n", re.M)
    labels = re.findall(r"^  ([*\w][*\w, ]*):", "".join(sections), re.M)
    documented = set(re.findall(r"\w+", " ".join(labels)))
    signature = ast.parse(f"def function{entry.signature}: ...")
    parameters = {node.arg for node in ast.walk(signature) if isinstance(node, ast.arg)}
    return sorted(parameters - documented)


def test_aliases_of_any_are_counted():
    aliases = "Tree = Any\nTrees = list[Tree]\nIds = list[int]"
    function = "def f(self, a: 'types.Trees', b: Ids, *c: dict[str, Any], d: int): ..."
    assert share_of_any([aliases, function]) == 0.5


def test_at_most_a_tenth_of_the_annotated_parameters_are_any():
    assert share_of_any(path.read_text() for path in ROOT.glob("jtbe/**/*.py")) <= 0.1


def test_a_parameter_that_is_only_mentioned_is_undocumented():
    docstring = "Uses `c`.\n\nArgs:\n  a, b: as in\n    c: no item.\n  **options: more.\n\nd: text."
    entry = signatures.Entry("f", "(a, b=1, *, c=None, d=(), **options)", docstring)
    assert undocumented_parameters(entry) == ["c", "d"]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_public_function_documents_its_arguments_and_result(entry):
    assert undocumented_parameters(entry) == []
    function = pkgutil.resolve_name(entry.name)
    if not inspect.isclass(function) and inspect.signature(function).return_annotation is not None:
        assert re.search(r"^(Returns|Yields):$", entry.docstring, re.M), "It needs Returns:"
