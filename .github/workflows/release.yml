# On a tag v*: builds one sdist, builds and checks each wheel from it, publishes them on PyPI, and
# deploys the documentation. A run that is started by hand builds and checks, and publishes nothing.
# CONTRIBUTING.md has the settings that PyPI and GitHub need first.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Check the tag against the version
        if: github.ref_type == 'tag'
        run: python scripts/release.py check-tag "$GITHUB_REF_NAME"
      - name: Make the README's links absolute
        run: python scripts/release.py link-readme "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_SHA"
      - name: Build the sdist
        run: |
          pip install build twine 'readme_renderer[md]'
          python -m build --sdist
      - name: Check the metadata and the description
        run: |
          twine check --strict dist/*.tar.gz
          python scripts/release.py check-description dist/*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: dist-sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        # A wheel for 3.12 serves every later Python.
        python: ["3.11", "3.12"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: dist-sdist
          path: build/sdist
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v3
      - name: Build and check the Linux wheel
        if: runner.os == 'Linux'
        run: |
          scripts/build_wheel.sh python build/sdist/*.tar.gz
          pip install dist/*.whl
          scripts/check_install.sh python
          pip install --dry-run "$(echo dist/*.whl)[cuda12]"
      - name: Build and check the macOS wheel, which has no CUDA module
        if: runner.os == 'macOS'
        env:
          JTBE_CUDA: "OFF"
          JTBE_NOTICES: nanobind robin-map xla-ffi
          MACOSX_DEPLOYMENT_TARGET: "13.0"
        run: |
          pip wheel --no-deps --wheel-dir dist build/sdist/*.tar.gz
          pip install dist/*.whl
          scripts/check_install.sh python --no-cuda
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.os }}-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  newest-python:
    needs: wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: actions/download-artifact@v8
        with:
          name: dist-ubuntu-24.04-3.12
          path: dist
      - name: Check the wheel for 3.12 on this Python
        run: |
          pip install dist/*.whl
          scripts/check_install.sh python

  docs:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: make docs PYTHON=python
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build/site

  # Only these last two jobs can publish, and they run none of the project's code.
  pypi:
    if: github.event_name == 'push' && github.ref_type == 'tag'
    needs: [sdist, wheel, newest-python, docs]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1

  # This is skipped whenever pypi is, so the site describes the newest release.
  pages:
    needs: [docs, pypi]
    runs-on: ubuntu-24.04
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    permissions:
      pages: write
      id-token: write
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
