"""Lets one source serve GitHub and MkDocs."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    """GitHub needs a bar escaped in a table's code, where MkDocs would print the backslash."""
    return re.sub(r"(?m)^\|.*$", lambda row: row[0].replace(r"\|", "|"), markdown)
