"""Runs the code on a page of the docs."""

import re


def code_of(page):
    """Returns the blocks that are marked `python`. Those marked `py` are not part of the script."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run(page):
    """Runs a page's blocks as one script, and returns its variables."""
    variables = {"__name__": "page"}
    exec(compile(code_of(page), page, "exec"), variables)
    return variables
