"""The steps of the release workflow that are more than one command. Run it in the checkout."""

import argparse
import email
import html.parser
import pathlib
import posixpath
import re
import sys
import tarfile
import tomllib

# Code is matched first, so that what looks like a link inside it is left alone.
_CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+).*?(?P=ticks)|(?P<opening>(?P<image>!\[[^\]]*)?\]\()(?P<target>[^)\s]+)",
    re.DOTALL,
)


def check_tag(tag: str) -> None:
    """Exits unless the tag is `v` and the version, in both places that state the version."""
    project = tomllib.loads(pathlib.Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    source = pathlib.Path("jtbe/__init__.py").read_text(encoding="utf-8")
    (in_source,) = re.findall(r'^__version__ = "(.*)"$', source, re.MULTILINE)
    for path, version in ("pyproject.toml", project["version"]), ("jtbe/__init__.py", in_source):
        if tag != f"v{version}":
            sys.exit(f"error: the tag is {tag}, but {path} has version {version}")


def _is_relative(target: str) -> bool:
    """Returns whether a link needs the repository. PyPI resolves a link to a heading by itself."""
    return not re.match(r"#|[a-z]+:", target)


def with_absolute_links(markdown: str, repository: str, commit: str) -> str:
    """Returns the README's text, with its relative links and images leading to GitHub."""

    def replace(match: re.Match[str]) -> str:
        if match["ticks"] or not _is_relative(match["target"]):
            return match[0]
        view = "raw" if match["image"] else "blob"
        path = posixpath.normpath(match["target"])
        return f"{match['opening']}{repository}/{view}/{commit}/{path}"

    return _CODE_OR_LINK.sub(replace, markdown)


def link_readme(repository: str, commit: str) -> None:
    """Rewrites README.md in place for PyPI, where relative links lead nowhere."""
    path = pathlib.Path("README.md")
    markdown = with_absolute_links(path.read_text(encoding="utf-8"), repository, commit)
    path.write_text(markdown, encoding="utf-8")


class _Targets(html.parser.HTMLParser):
    """Collects the addresses of a page's links and images."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value or "" for name, value in attrs if name in ("href", "src")]


def rendered_targets(markdown: str) -> list[str]:
    """Renders Markdown as PyPI does, and returns the addresses of its links and images."""
    from readme_renderer.markdown import render  # The other steps need no package.

    page = render(markdown)
    if page is None:
        sys.exit("error: the description is empty, or readme_renderer[md] is not installed")
    parser = _Targets()
    parser.feed(page)
    return parser.targets


def check_description(sdist: pathlib.Path) -> None:
    """Exits unless the sdist's description renders with no relative link or image."""
    with tarfile.open(sdist) as archive:
        metadata = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO").read()
    description = email.message_from_string(metadata.decode()).get_payload()
    if relative := list(filter(_is_relative, rendered_targets(description))):
        sys.exit(f"error: these links would be broken on PyPI: {', '.join(relative)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for step, arguments in {
        check_tag: {"tag": str},
        link_readme: {"repository": str, "commit": str},
        check_description: {"sdist": pathlib.Path},
    }.items():
        command = commands.add_parser(step.__name__.replace("_", "-"), help=step.__doc__)
        command.set_defaults(step=step)
        for name, kind in arguments.items():
            command.add_argument(name, type=kind)
    options = vars(parser.parse_args())
    options.pop("step")(**options)


if __name__ == "__main__":
    main()
