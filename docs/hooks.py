"""MkDocs hooks that write the reference from the docstrings and from each command's `--help`.

A public name without a docstring is a warning, which fails the strict build. Run this file to list
those names without building.
"""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest import mock

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
WHOLLY_PUBLIC = re.compile(r"fedcore\.(clients|context|errors|results|seeds|ports\.(?!renamed)\w+)")
"""The modules that need no `__all__`, because all that they define is public."""

Member = griffe.Object | griffe.Alias


def on_config(config: MkDocsConfig) -> None:
    assert config.nav is not None
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    pages = [{name: f"reference/api/{name}.md"} for name in public_modules()]
    reference.append({"Python API": ["reference/api/index.md", *pages]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in undocumented():
        get_plugin_logger("reference").warning(f"{path} is public, and has no docstring.")
    pages = {"cli": "\n\n".join(command_help((), {})), "api/index": module_index()}
    pages |= {f"api/{name}": module_page(name) for name in public_modules()}
    for name, text in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))


@cache
def public_modules() -> dict[str, dict[str, Member]]:
    """Each public module's path, with the classes, functions and constants that it offers."""
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "adapters"], allow_inspection=False)
    waiting, found = [loader.load("fedcore"), loader.load("fedcore_adapters")], {}
    while waiting:
        module = waiting.pop()
        waiting += [
            each for each in module.members.values() if not each.is_alias and each.is_module
        ]
        found[module.path] = {
            name: module[name] for name in _public_names(module) if not module[name].is_module
        }
    return {path: found[path] for path in sorted(found) if found[path]}


def _public_names(module: Member) -> list[str]:
    names = [name for name in module.members if not name.startswith("_")]
    if module.path == "fedcore":  # Its `__all__` is computed from its stub file.
        return [name for name in names if not getattr(module[name], "runtime", True)]
    if module.exports is not None:
        return [str(name) for name in module.exports]
    own = [
        name for name in names if not module[name].is_alias and not _is_type_variable(module[name])
    ]
    return own if WHOLLY_PUBLIC.fullmatch(module.path) else []


def _is_type_variable(member: Member) -> bool:
    return member.is_attribute and str(member.value).startswith("TypeVar(")


@cache
def homes() -> dict[str, str]:
    """Where each public object is shown: the first module that offers it."""
    found: dict[str, str] = {}
    for path, names in public_modules().items():
        for name, value in names.items():
            found.setdefault(value.canonical_path, f"{path}.{name}")
    return found


def shown_members(kind: Member) -> dict[str, Member]:
    """A class's public members, less those that the page of a public base class explains."""
    if not kind.is_class:
        return {}
    bases = [base for base in kind.mro() if base.path in homes()]
    explained = {name for base in bases for name in base.all_members}
    shown = [
        member
        for name, member in kind.all_members.items()
        if not name.startswith("_")
        if name not in explained or (name in kind.members and member.docstring)
        if member.docstring or not member.is_attribute or _is_declared(member)
    ]
    shown.sort(key=lambda member: (member.is_function, member.inherited))
    return {member.name: member for member in shown}


def _is_declared(attribute: Member) -> bool:
    """A field or a property, as opposed to whatever a method assigns to `self`."""
    return bool(attribute.labels & {"class-attribute", "property"}) or attribute.value is None


def undocumented() -> Iterator[str]:
    """Plain fields are exempt, since their class may explain them."""
    for path, names in public_modules().items():
        if not next(iter(names.values())).parent.docstring:
            yield path
        for name, value in names.items():
            if not value.docstring:
                yield f"{path}.{name}"
            for member in shown_members(value).values():
                if not member.docstring and (member.is_function or "property" in member.labels):
                    yield f"{path}.{name}.{member.name}"


def module_page(path: str) -> str:
    def entry(path: str, **options: object) -> str:
        return f"::: {path}\n    options: {json.dumps(options)}"

    entries, links = [], []
    for name, value in public_modules()[path].items():
        if (home := homes()[value.canonical_path]) != f"{path}.{name}":
            links.append(f"[`{name}`][{home}]")
            continue
        members = list(shown_members(value))
        bases = value.is_class and any(base.path in homes() for base in value.resolved_bases)
        entries.append(entry(home, members=members, inherited_members=members, show_bases=bases))
    title = entry(path, heading_level=1, members=[], show_root_full_path=True)
    return "\n\n".join([title, *[f"It also has {', '.join(links)}."] * bool(links), *entries])


def module_index() -> str:
    lines = ["# Python API", "", "| Module | What it holds |", "| --- | --- |"]
    for path, names in public_modules().items():
        docstring = next(iter(names.values())).parent.docstring
        summary = " ".join(docstring.value.partition("\n\n")[0].split()) if docstring else ""
        lines.append(f"| [`{path}`]({path}.md) | {summary} |")
    return "\n".join(lines)


def command_help(command: tuple[str, ...], seen: dict[str, str]) -> Iterator[str]:
    """The help of a command, and then of each subcommand that it lists.

    Several commands share whole groups of flags. `seen` says which one showed a group first.
    """
    from fedcore.cli import main

    with mock.patch.dict(os.environ, COLUMNS="88"), redirect_stdout(io.StringIO()) as printed:
        main([*command, "--help"])
    name, text = " ".join(["fedcore", *command]), printed.getvalue().strip()
    paragraphs = []
    for paragraph in text.split("\n\n"):
        title, _, flags = paragraph.partition(":\n  -")
        first = seen.setdefault(" ".join(paragraph.split()), name)
        paragraphs.append(f"{title}: as for {first}" if flags and first != name else paragraph)
    yield f"{'#' * (len(command) + 1)} {name if command else 'The command line'}"
    yield "\n".join(["```text", "\n\n".join(paragraphs), "```"])
    if not command or "} ..." in " ".join(text.split()):
        for each in re.findall(
            r"^    (\w+)  " if command else r"^  ([a-z]+)  ", text, re.MULTILINE
        ):
            yield from command_help((*command, each), seen)


if __name__ == "__main__":
    print(*undocumented(), sep="\n")
