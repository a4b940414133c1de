"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import types
from functools import partial
from pathlib import Path

import pytest

import fedcore

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("error::fedcore.FedcoreWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_examples_of_a_page_run_in_order_and_strictly(page, tmp_path, monkeypatch):
    monkeypatch.setattr(fedcore, "Federation", partial(fedcore.Federation, strict=True))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), vars(module))


def test_links_lead_to_files_and_the_readme_lists_every_page():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def test_the_asyncio_example(tmp_path):
    example = ROOT / "docs" / "examples" / "asyncio_app.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"Reached 9\d\.\d% in \d+ rounds, while the application ticked [1-9]", done.stdout
    )


def test_the_manual_lists_every_code_of_a_warning():
    files = [*ROOT.glob("fedcore/**/*.py"), *ROOT.glob("adapters/**/*.py")]
    source = "".join(file.read_text() for file in files)
    raised = set(re.findall(r'(?:[Nn]otice|\.warn)\(\s*"([a-z-]+)"', source))
    raised |= set(re.findall(r'FedcoreWarning\(\w+, "([a-z-]+)"', source))
    table = (ROOT / "docs" / "warnings.md").read_text().partition("## Codes")[2]
    firsts = "".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"`([a-z-]+)`", firsts)) == raised
