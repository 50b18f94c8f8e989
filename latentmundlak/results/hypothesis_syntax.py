"""Reads the text of a hypothesis as arithmetic on named draws. Nothing in it is run."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import special

from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.syntax import MAX_LENGTH, MAX_NESTING, Place

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "logit": special.logit,
    "inv_logit": special.expit,
}
_SUMS: dict[str, Callable[..., Any]] = {"+": np.add, "-": np.subtract}
_PRODUCTS: dict[str, Callable[..., Any]] = {"*": np.multiply, "/": np.divide}
_RELATIONS = {">=": ">", "<=": "<", "==": "=", ">": ">", "<": "<", "=": "="}
_CLOSERS = {"(": ")", "[": "]"}
_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WORD, _NAME_PART, _SPACE = re.compile(r"[^\W\d][\w.]*"), re.compile(r"[\w.:]+"), re.compile(r"\s*")
_QUOTE_HINT = "A name that holds other signs goes in back-quotes, as in `1|g_sigma`."


class Names(Protocol):
    def is_parameter(self, name: str) -> bool: ...

    def draws(self, name: str, is_quoted: bool) -> np.ndarray:
        """Raises a ModelError if there is no such name."""


@dataclass(frozen=True)
class Statement:
    left: Any
    right: Any  # zero if there is no comparison
    relation: str  # >, <, = or nothing


def read(text: str, names: Names) -> Statement:
    if len(text) > MAX_LENGTH:
        raise ModelError(f"A hypothesis may have {MAX_LENGTH:,} characters, and this one has {len(text):,}.")
    with np.errstate(all="ignore"):
        return _Reader(text, names).statement()


class _Reader:
    def __init__(self, text: str, names: Names) -> None:
        self.text, self.names, self.position, self.depth = text, names, 0, 0

    def statement(self) -> Statement:
        left, relation = self._sum(), self._take(*_RELATIONS)
        right = self._sum() if relation else 0.0
        if self._skip() < len(self.text):
            is_second = self.text[self.position] in "<>="
            raise self._error(
                "A hypothesis makes one comparison." if is_second else f"An operator must stand here. {_QUOTE_HINT}"
            )
        return Statement(left, right, _RELATIONS.get(relation, ""))

    def _sum(self) -> Any:
        return self._chain(_SUMS, lambda: self._chain(_PRODUCTS, self._signed))

    def _chain(self, operators: dict[str, Callable[..., Any]], operand: Callable[[], Any]) -> Any:
        value = operand()
        while symbol := self._take(*operators):
            value = operators[symbol](value, operand())
        return value

    def _signed(self) -> Any:
        """As in R and Python, a power binds more tightly than the sign before it."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self._error(f"This is nested more than {MAX_NESTING} deep.")
        if sign := self._take(*_SUMS):
            value = _SUMS[sign](0, self._signed())
        else:
            value = self._operand()
            value = np.power(value, self._signed()) if self._take("**", "^") else value
        self.depth -= 1
        return value

    def _operand(self) -> Any:
        start = self._skip()
        if self._take("("):
            return self._closed(start)
        if self._take("`"):
            if (end := self.text.find("`", self.position)) < 0:
                raise self._error("This back-quote is never closed.", start)
            self.position = end + 1
            return self._named(self.text[start + 1 : end] + self._brackets("["), start, is_quoted=True)
        if number := self._match(_NUMBER):
            return np.float64(number)
        if not (word := self._match(_WORD)):
            raise self._error("A name, a number or a parenthesis must stand here.")
        if word in FUNCTIONS and self.text.startswith("(", self._skip()):
            return self._call(word, start)
        while self._match(_NAME_PART) or self._brackets("(["):
            pass
        return self._named(self.text[start : self.position], start, is_quoted=False)

    def _call(self, function: str, start: int) -> Any:
        opening = self.position
        if self.names.is_parameter(whole := function + self._brackets("(")):
            raise self._error(
                f"{whole} is a parameter's name too. Write `{whole}` for it, or double the function's parentheses.",
                start,
            )
        self.position = opening + 1
        return FUNCTIONS[function](self._closed(opening))

    def _closed(self, opening: int) -> Any:
        value = self._sum()
        if not self._take(")"):
            raise self._error("This parenthesis is not closed where its contents end.", opening)
        return value

    def _brackets(self, openers: str) -> str:
        """The text from an opening bracket here to its match, or nothing."""
        start, depth = self.position, 0
        if start == len(self.text) or (opener := self.text[start]) not in openers:
            return ""
        for index in range(start, len(self.text)):
            depth += (self.text[index] == opener) - (self.text[index] == _CLOSERS[opener])
            if not depth:
                self.position = index + 1
                return self.text[start : self.position]
        raise self._error("This bracket is never closed.")

    def _named(self, name: str, start: int, is_quoted: bool) -> np.ndarray:
        try:
            return self.names.draws(name, is_quoted)
        except ModelError as error:
            hint = f" The functions are {listing(FUNCTIONS, 10)}." if "(" in name and not is_quoted else ""
            raise self._error(f"{error}{hint}", start) from None

    def _skip(self) -> int:
        self._match(_SPACE)
        return self.position

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.position)
        self.position = found.end() if found else self.position
        return found[0] if found else ""

    def _take(self, *symbols: str) -> str:
        start = self._skip()
        symbol = next((symbol for symbol in symbols if self.text.startswith(symbol, start)), "")
        self.position += len(symbol)
        return symbol

    def _error(self, message: str, position: int | None = None) -> ModelError:
        return Place(self.text, self.position if position is None else position).error(message)
