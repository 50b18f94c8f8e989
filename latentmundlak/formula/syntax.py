"""Formula text to formulae's syntax tree, with positions for messages and limits on size."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner
from formulae.token import Token

from latentmundlak.errors import ModelError

MAX_LENGTH = 50_000
MAX_NESTING = 30
MAX_DEPTH = 120

type Syntax = Any  # formulae's tree classes share no base

_HINTS = {
    "^": "Write a power as **, for example I(x**2).",
    "%": "R's % operators are not supported. Write 'b %in% a' as a:b.",
    "$": "Use the column's bare name.",
    ".": "List the predictors; '.' does not stand for the other columns.",
    "|": "A group term needs parentheses, as in (1|g).",
    "&": "Write 'a & b' as a product inside I().",
    ")": "It closes no parenthesis.",
    "!": "Write 'not a' as I(a == 0).",
    **dict.fromkeys("=<>", "Put a comparison inside I(), as in I(x > 0)."),
}


@dataclass(frozen=True)
class Place:
    """A position in a formula's text."""

    text: str
    start: int

    def error(self, message: str) -> ModelError:
        return ModelError(self.marked(message))

    def marked(self, message: str) -> str:
        left = max(0, self.start - 60)
        line = "".join(" " if char.isspace() else char for char in self.text[left : self.start + 60])
        return f"{message}\n    {line}\n    {' ' * (self.start - left)}^"


class _Scanner(Scanner):
    """Adds positions, `||`, exponents in numbers and names that start with an underscore."""

    current: int

    def add_token(self, kind: str, literal: Any = None) -> None:
        if kind == "NUMBER" and literal > sys.float_info.max:
            raise Place(self.code, self.start).error("This number is too large.")
        super().add_token(kind, literal)
        self.tokens[-1].place = Place(self.code, self.start)

    def scan_token(self) -> None:
        char = self.peek()
        if char == "_":
            self.identifier()
        elif char.isspace():  # text pasted from a document has no-break spaces
            self.current += 1
        elif char == "|" == self.peek_next():
            self.current += 2
            self.add_token("PIPE")
        elif char == "`" and self.code.find("`", self.current + 1) < 0:
            raise Place(self.code, self.start).error("This back-quote is never closed.")
        else:
            try:
                super().scan_token()
            except ModelError:
                raise
            except (ScanError, ValueError, IndexError):
                message = "This quote is never closed." if char in "'\"" else _unexpected(char)
                raise Place(self.code, self.start).error(message) from None
            if self.tokens and self.tokens[-1].kind == "NUMBER":
                self._scan_exponent()

    def _scan_exponent(self) -> None:
        end = self.current + 1 + (self.peek_next() in ("+", "-"))
        if self.peek() in ("e", "E") and self.code[end : end + 1].isdecimal():
            while self.code[end : end + 1].isdecimal():
                end += 1
            self.current = end
            self.tokens.pop()
            self.add_token("NUMBER", float(self.code[self.start : end]))


class _Parser(Parser):
    """Gives the innermost trees their place."""

    def primary(self) -> Syntax:
        token = self.peek()
        tree = super().primary()
        tree.place = getattr(token, "place", None)
        return tree


def _unexpected(lexeme: str) -> str:
    hint = _HINTS.get(lexeme[0], "Join terms with +, and put a name with unusual characters in back-quotes.")
    return f"Unexpected {lexeme!r} in the formula. {hint}"


def parse(text: str, add_intercept: bool = True) -> tuple[Syntax, Syntax]:
    """The trees of the left and right sides of `text`."""
    if not isinstance(text, str):
        raise ModelError(f"A formula must be a string, not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise ModelError(f"The formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    tokens = tokens_of(text, add_intercept)
    parser = _Parser(tokens)
    try:
        tree = parser.parse()
    except ParseError as error:
        if parser.at_end():
            raise Place(text, len(text)).error("The formula ends too early: a term or a bracket is missing.") from None
        token = parser.peek()
        hint = _HINTS.get(token.lexeme[0], error) if token.lexeme[0] in "%.!" else error
        place = getattr(token, "place", Place(text, len(text)))
        raise place.error(f"Unexpected {token.lexeme!r} in the formula. {hint}") from None
    if not parser.at_end():
        raise parser.peek().place.error(_unexpected(parser.peek().lexeme))
    if not is_operation(tree := unwrapped(tree), "TILDE"):
        raise Place(text, 0).error("No outcome variable is set! Write the formula as 'outcome ~ predictors'.")
    for side in (tree.left, tree.right):
        _check_depth(side, text)
    return tree.left, tree.right


def tokens_of(text: str, add_intercept: bool) -> list[Token]:
    if not text.strip():
        raise ModelError("The formula is empty. Write it as 'outcome ~ predictors'.")
    scanner = _Scanner(text)
    try:
        tokens = scanner.scan(add_intercept)
    except ScanError:
        second = [token for token in scanner.tokens if token.kind == "TILDE"][1]
        raise second.place.error("A formula has one '~'. Join several formulas as bf(...) + bf(...).") from None
    nesting = signs = 0
    for token in tokens:
        nesting += token.kind.startswith("LEFT_") - token.kind.startswith("RIGHT_")
        signs = signs + 1 if token.kind in ("PLUS", "MINUS") else 0
        if nesting > MAX_NESTING or signs > 3:
            what = "Too many signs in a row." if signs > 3 else f"Brackets nest at most {MAX_NESTING} deep."
            raise token.place.error(what)
    return tokens


def _check_depth(side: Syntax, text: str) -> None:
    stack = [(part, 0) for _, part in summands(side)]
    while stack:
        tree, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise Place(text, 0).error(f"A term chains more than {MAX_DEPTH} operations. Compute it as a column.")
        stack.extend((child, depth + 1) for child in children(tree))


def is_operation(tree: Syntax, *kinds: str) -> bool:
    return isinstance(tree, expr.Binary) and tree.operator.kind in kinds


def unwrapped(tree: Syntax) -> Syntax:
    """The tree without its outer parentheses."""
    while isinstance(tree, expr.Grouping):
        tree = tree.expression
    return tree


def summands(tree: Syntax) -> list[tuple[str, Syntax]]:
    """The parts of a chain of + and -, each with its operator's kind."""
    parts = []
    while is_operation(tree, "PLUS", "MINUS"):
        parts.append((tree.operator.kind, tree.right))
        tree = tree.left
    return [("PLUS", tree), *reversed(parts)]


def children(tree: Syntax) -> list[Syntax]:
    match tree:
        case expr.Binary():
            return [tree.left, tree.right]
        case expr.Unary():
            return [tree.right]
        case expr.Grouping():
            return [tree.expression]
        case expr.Call():
            return [tree.callee, *tree.args]
        case expr.Assign():
            return [tree.name, tree.value]
    return []


def subtrees(tree: Syntax) -> Iterator[Syntax]:
    """The tree and everything in it, from left to right."""
    stack = [tree]
    while stack:
        current = stack.pop()
        yield current
        stack.extend(reversed(children(current)))


def place_of(tree: Syntax) -> Place:
    return next((part.place for part in subtrees(tree) if getattr(part, "place", None)), Place("", 0))


def name_of(tree: Syntax) -> str | None:
    """The name, if the tree is a bare or back-quoted one."""
    if isinstance(tree, expr.QuotedName):
        return str(tree.expression.lexeme[1:-1])
    return str(tree.name.lexeme) if isinstance(tree, expr.Variable) and tree.level is None else None
