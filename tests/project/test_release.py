"""The scripts that build, check and publish a release. CI also runs them on the real wheel."""

import importlib.metadata
import json
import pathlib
import shutil
import subprocess
import sysconfig
import tarfile
import venv

import check_package
import notices
import pytest
import release

import jtbe
from support.paths import ROOT
from support.processes import python

pytestmark = pytest.mark.tools

REPOSITORY = "https://github.example/owner/jtbe"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Moves into a copy of the files that the release scripts read."""
    for name in "pyproject.toml", "README.md", "jtbe/__init__.py":
        write(tmp_path / name, (ROOT / name).read_text())
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_release(*args):
    return python(ROOT / "scripts/release.py", *args)


def test_the_tag_must_be_the_version(checkout):
    version = jtbe.__version__
    assert run_release("check-tag", f"v{version}").returncode == 0
    for tag in version, f"v{version}rc1", "v99.0":
        result = run_release("check-tag", tag)
        assert result.returncode == 1
        assert f"the tag is {tag}, but pyproject.toml has version {version}" in result.stderr
    write(checkout / "jtbe/__init__.py", '__version__ = "99.0"\n')
    assert "__init__.py has version 99.0" in run_release("check-tag", f"v{version}").stderr


def check_readme_as_description():
    write(pathlib.Path("jtbe-1/PKG-INFO"), "Name: jtbe\n\n" + pathlib.Path("README.md").read_text())
    with tarfile.open("jtbe-1.tar.gz", "w:gz") as archive:
        archive.add("jtbe-1")
    return run_release("check-description", "jtbe-1.tar.gz")


def test_the_readme_renders_on_pypi_with_links_to_files_that_exist(checkout):
    assert "would be broken on PyPI" in check_readme_as_description().stderr
    assert run_release("link-readme", REPOSITORY, "abc").returncode == 0
    result = check_readme_as_description()
    assert result.returncode == 0, result.stderr
    targets = release.rendered_targets((checkout / "README.md").read_text())
    paths = [t.partition("/abc/")[2].partition("#")[0] for t in targets if REPOSITORY in t]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("markdown", ['<img src="a.svg">', "[text][name]\n\n[name]: a.svg"])
def test_a_link_that_is_not_rewritten_stops_the_release(checkout, markdown):
    write(checkout / "README.md", release.with_absolute_links(markdown, REPOSITORY, "abc"))
    result = check_readme_as_description()
    assert result.returncode == 1
    assert "a.svg" in result.stderr


def test_only_relative_links_are_rewritten():
    kept = "[a](https://example.org) [b](#speed) `f[0](x)`\n```python\ng[1](y)\n```\n"
    assert release.with_absolute_links(kept + "[![`c`](./c.svg)](d.md#e)", "R", "abc") == (
        kept + "[![`c`](R/raw/abc/c.svg)](R/blob/abc/d.md#e)"
    )


def test_a_notice_is_copied_from_the_toolchain_or_the_build_fails(checkout, monkeypatch):
    for name in "cuda-cudart-static", "cuda-cudart-static_linux-64":
        record = {"name": name, "extracted_package_dir": str(checkout / name)}
        write(checkout / f"conda-meta/{name}-1-0.json", json.dumps(record))
        write(checkout / name / "info/licenses/LICENSE", f"The terms of {name}.")
    monkeypatch.setenv("JTBE_TOOLCHAIN", str(checkout))
    monkeypatch.setenv("JTBE_NOTICES", "cuda-runtime")
    assert notices.dynamic_metadata({}, {}) == {
        "license": "Apache-2.0 AND LicenseRef-NVIDIA-End-User-License-Agreement",
        "license-files": ["LICENSE", "third_party/cuda-runtime.txt"],
    }
    copied = (checkout / "third_party/cuda-runtime.txt").read_text()
    assert copied == "The terms of cuda-cudart-static."
    shutil.rmtree(checkout / "cuda-cudart-static")
    with pytest.raises(FileNotFoundError, match="no licence for the cuda-cudart-static"):
        notices.dynamic_metadata({}, {})


@pytest.mark.parametrize("component", ["nanobind", "robin-map"])
def test_a_package_without_its_notice_fails_the_build(checkout, monkeypatch, component):
    write(checkout / "nanobind/ext/robin_map/include/tsl/robin_map.h", "/* A map. */")
    bare = importlib.metadata.Distribution.at(checkout / "nanobind-1.dist-info")
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: bare)
    monkeypatch.setenv("JTBE_NOTICES", component)
    with pytest.raises(FileNotFoundError, match=r"no licenses/LICENSE|copyright notice"):
        notices.dynamic_metadata({}, {})


@pytest.fixture
def site_packages(tmp_path):
    """Makes an environment with a stand-in for the Linux wheel, and returns its site-packages."""
    venv.create(tmp_path, symlinks=True)
    folder = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for name in "__init__.py", "__main__.py", "_cuda.py", "py.typed":
        write(folder / "jtbe" / name, "")
    texts = check_package.NOTICES | check_package.LINUX_NOTICES
    for name, text in texts.items():
        write(folder / "jtbe-1.dist-info/licenses" / name, text)
    write(folder / "jtbe-1.dist-info/METADATA", "".join(f"License-File: {n}\n" for n in texts))
    return folder


def run_alone(*command):
    """Runs a command that cannot find the real jtbe through the environment."""
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})


@pytest.mark.parametrize(
    ("path", "contents", "problem"),
    [
        ("jtbe/_cuda.py", None, "the CUDA module does not load: No module named"),
        ("jtbe/_cuda.abi3.so", "cut short", "the CUDA module does not load"),
        ("jtbe/py.typed", None, "py.typed is missing"),
        ("jtbe-1.dist-info/licenses/third_party/cccl.txt", None, "cccl.txt is missing"),
        ("jtbe-1.dist-info/licenses/third_party/nanobind.txt", "", "does not contain"),
        ("jtbe-1.dist-info/METADATA", "Name: jtbe", "the metadata does not list"),
    ],
)
def test_the_install_check_fails_on_a_damaged_install(
    tmp_path, site_packages, path, contents, problem
):
    if contents is None:
        (site_packages / path).unlink()
    else:
        write(site_packages / path, contents)
    result = run_alone(ROOT / "scripts/check_install.sh", tmp_path / "bin/python")
    assert result.returncode == 1
    assert problem in result.stderr
    assert "example.py" not in result.stderr, "The check went on after it had failed"


def test_a_wheel_without_cuda_must_be_declared(tmp_path, site_packages):
    check = tmp_path / "bin/python", ROOT / "scripts/check_package.py"
    assert run_alone(*check).returncode == 0
    assert "there is a CUDA module" in run_alone(*check, "--no-cuda").stderr
    (site_packages / "jtbe/_cuda.py").unlink()
    for name in check_package.LINUX_NOTICES:
        (site_packages / "jtbe-1.dist-info/licenses" / name).unlink()
    assert run_alone(*check, "--no-cuda").returncode == 0
    assert run_alone(*check).returncode == 1
