"""A finished table as plain text, Markdown, HTML or LaTeX. Whatever a label holds, it stays text."""

import html
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from tabulate import LATEX_ESCAPE_RULES, tabulate

from latentmundlak.results.paper.wording import MINUS

# Some dialects ignore a backslash before the signs that get entities, or read it as the start of mathematics.
_MARKDOWN = str.maketrans(
    {sign: f"\\{sign}" for sign in "\\`*_|{}"}
    | {sign: f"&#{ord(sign)};" for sign in "[]~$^@"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
_LATEX = str.maketrans(
    LATEX_ESCAPE_RULES
    | {"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}", '"': "''"}
    | {MINUS: "$-$", "²": "$^2$", "\N{GREEK SMALL LETTER CHI}": r"$\chi$"}
)
_ALIGNMENT = ("left", "right", "right", "right")
_RULE = "1px solid"


def _markdown(text: str) -> str:
    return text.translate(_MARKDOWN)


def _latex(text: str) -> str:
    return text.translate(_LATEX)


def one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


@dataclass(frozen=True, repr=False)
class Report:
    """A fit's table. `table` has its numbers, by `section` and `term`, and `note` the text that goes under it."""

    table: pd.DataFrame
    note: str
    _header: list[str]
    _cells: list[list[str]]

    def _rendered(self, style: str, escape: Callable[[str], str], heading: str, indent: str) -> str:
        rows, last = [], None
        for (section, term), cells in zip(self.table.index, self._cells, strict=True):
            rows += [[heading.format(escape(one_line(section))), "", "", ""]] * (section != last)
            rows.append(
                [indent + escape(one_line(term)), *(cell if style == "pipe" else escape(cell) for cell in cells)]
            )
            last = section
        header = [escape(text) for text in self._header]
        options: dict[str, Any] = {"colalign": _ALIGNMENT, "disable_numparse": True, "preserve_whitespace": True}
        return str(tabulate(rows, header, style, **options))

    def to_markdown(self) -> str:
        """A pipe table, and the note as a paragraph."""
        return f"{self._rendered('pipe', _markdown, '**{}**', '')}\n\n*Note.* {_markdown(one_line(self.note))}\n"

    def to_html(self) -> str:
        """A table and a paragraph, which need no style sheet."""
        table = self._rendered("unsafehtml", html.escape, "<strong>{}</strong>", "&emsp;")
        table = table.replace("<table>", f'<table style="border-collapse: collapse; border-block: {_RULE}">', 1)
        table = table.replace("<thead>", f'<thead style="border-bottom: {_RULE}">', 1)
        table = table.replace("<td>", '<td style="text-align: left">').replace("right;", "right; padding-left: 1.5em;")
        return f"{table}\n<p><em>Note.</em> {html.escape(one_line(self.note))}</p>\n"

    def to_latex(self) -> str:
        """A `tabular` and a paragraph, to put in a `table` under your caption. It needs the package booktabs."""
        table = self._rendered("latex_raw", _latex, r"\textit{{{}}}", r"\quad ")
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):  # tabulate's own booktabs style would escape again
            table = table.replace("\\hline\n", f"{rule}\n", 1)
        return f"{table}\n\n\\smallskip\n{{\\footnotesize \\textit{{Note.}} {_latex(one_line(self.note))}\\par}}\n"

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        lines = self._rendered("simple", str, "{}", "  ")
        width = max(60, *map(len, lines.splitlines()))
        return f"{lines}\n\n{textwrap.fill(f'Note. {one_line(self.note)}', width)}".replace(MINUS, "-")
