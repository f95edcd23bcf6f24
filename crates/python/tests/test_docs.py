"""Runs the Python examples of the README and the docs. Those of one page share their variables."""

import re
import runpy
import shutil

import pytest
from conftest import CHECKOUT

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")) if EXAMPLE.search(page.read_text())]


def test_the_pages_have_examples():
    assert {"README.md", "python.md", "pytorch.md", "dask.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    shutil.copytree(CHECKOUT / "tests/data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    # As a file, since a capture reads its source.
    (tmp_path / "example.py").write_text("".join(EXAMPLE.findall(page.read_text())))
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
