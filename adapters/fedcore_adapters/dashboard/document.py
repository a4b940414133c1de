"""The page's files as one document, with a policy that lets nothing else load or run."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

_SCRIPTS = ("elements", "figures", "tooltip", "chart", "timeline", "run", "comparison", "main")


@cache
def document() -> tuple[str, str]:
    """The HTML, and its Content-Security-Policy."""
    style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'self'; require-trusted-types-for 'script'"
    )
    return Template(_read("index.html")).substitute(style=style, script=script), policy


def _read(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
