"""A MkDocs hook: the API page must show every name and argument in tests/interface.txt.

mkdocstrings leaves out a name that has no docstring, so that fails a strict build too.
"""

from __future__ import annotations

import html
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_INTERFACE = Path(__file__).parent.parent / "tests" / "interface.txt"


def on_page_content(content: str, page: Any, **_: Any) -> None:
    if page.file.src_uri == "api.md":
        for problem in _problems(content):
            logging.getLogger("mkdocs.hooks").warning("api.md: %s", problem)


def _problems(content: str) -> Iterator[str]:
    _, *pieces = re.split(r'<h\d id="([\w.]+)"', content)
    sections = dict(zip(pieces[::2], map(_prose, pieces[1::2]), strict=True))
    for name, signature in re.findall(r"^(\w[\w.]*)(.*)", _INTERFACE.read_text(), re.M):
        # A class that is only returned is listed without its module.
        prose = next((x for path, x in sections.items() if f".{path}".endswith(f".{name}")), None)
        if prose is None:
            yield f"{name} is not on the page, or has no docstring"
        elif "arguments are those of" not in prose:
            for argument in re.findall(r"(?:\(|, )\**(?!self\b)(\w+)", signature):
                is_field = f"{name}.{argument}" in sections
                if not (is_field or re.search(rf"\b{argument}\b", prose)):
                    yield f"the docstring of {name} does not explain {argument}"


def _prose(section: str) -> str:
    """Without the heading and the signature."""
    text = re.sub(r"<pre.*?</pre>", "", section.partition("</h")[2], flags=re.S)
    return html.unescape(re.sub(r"<[^>]*>", "", text))
