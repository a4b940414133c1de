"""The manual's examples run, and its tutorials can be followed word for word."""

import ast
import os
import re
import signal
import subprocess
import sys
import types
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import fedcore

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/**/*.md")} - {*TUTORIALS})]
SOURCES = sorted([*ROOT.glob("fedcore/**/*.py"), *ROOT.glob("adapters/**/*.py")])


def blocks(text):
    """Each fenced block's language, title and content."""
    return re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text, re.DOTALL | re.MULTILINE)


def texts():
    yield from ((str(page.relative_to(ROOT)), page.read_text()) for page in PAGES)
    for file in SOURCES:
        if "```python" in (source := file.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(
                    node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
                ):
                    name = f"{file.relative_to(ROOT)}:{getattr(node, 'name', '')}"
                    yield name, ast.get_docstring(node) or ""


EXAMPLES = {
    name: examples
    for name, text in texts()
    if (examples := [code for language, _, code in blocks(text) if language == "python"])
}


@pytest.mark.filterwarnings("error::fedcore.FedcoreWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_of_a_page_or_a_docstring_run_strictly(name, tmp_path, monkeypatch):
    monkeypatch.setattr(fedcore, "Federation", partial(fedcore.Federation, strict=True))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for number, code in enumerate(EXAMPLES[name], 1):
        exec(compile(code, f"{name}, block {number}", "exec"), vars(module))


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_prints_what_it_says(page, tmp_path):
    steps, promised = [], []
    for language, title, content in blocks(page.read_text()):
        if title:
            steps.append(f"cat > {title} <<'END_OF_FILE'\n{content}END_OF_FILE\n")
        elif language == "sh":
            steps.append(content)
        else:
            assert language == "text", "A reader could not tell what to do with this block."
            promised += content.splitlines()

    lines = iter(output := follow("".join(steps), tmp_path).splitlines())
    for line in filter(str.strip, promised):
        pattern = re.sub(r"\\\.\\\.\\\.", ".*", re.escape(" ".join(line.split())))
        pattern = re.sub(r"\d+", r"\\d+", pattern)
        found = any(re.search(pattern, " ".join(each.split())) for each in lines)
        assert found, f"{line!r} is missing or out of order in:\n" + "\n".join(output)


def follow(script, folder):
    """Run a shell script to its end, stop whatever it left running, and return its output."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    (work := folder / "work").mkdir()
    with (folder / "output").open("a") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=work,
            env=env | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, (folder / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "output").read_text()


def test_the_links_of_the_readme_lead_to_files():
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / "README.md").read_text())
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_the_manual_lists_every_code_of_a_warning():
    source = "".join(file.read_text() for file in SOURCES)
    raised = set(re.findall(r'(?:[Nn]otice|[._]warn)\(\s*"([a-z-]+)"', source))
    raised |= set(re.findall(r'FedcoreWarning\(\w+, "([a-z-]+)"', source))
    table = (ROOT / "docs/reference/warnings.md").read_text().partition("## Codes")[2]
    firsts = "".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"`([a-z-]+)`", firsts)) == raised
