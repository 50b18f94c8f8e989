"""`bf()` and its companions: formulas as users write and join them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from latentmundlak.errors import ModelError


@dataclass(frozen=True)
class ParameterFormula:
    """The formula of a distributional or non-linear parameter."""

    text: str
    nl: bool = False


@dataclass(frozen=True)
class ResponseFormula:
    """One response, with the formulas of its parameters."""

    text: str
    parameters: tuple[ParameterFormula, ...] = ()
    family: Any = None
    nl: bool = False


@dataclass(frozen=True)
class CorrelationSetting:
    name: str
    value: bool


@dataclass(frozen=True)
class Formulas:
    """The formulas of a model. The first response is the outcome."""

    responses: tuple[ResponseFormula, ...]
    rescor: bool = False
    mecor: bool = True

    def __add__(self, other: object) -> Formulas:
        match other:
            case Formulas():
                return Formulas(
                    self.responses + other.responses, self.rescor or other.rescor, self.mecor and other.mecor
                )
            case ParameterFormula():
                *earlier, last = self.responses
                return replace(self, responses=(*earlier, replace(last, parameters=(*last.parameters, other))))
            case CorrelationSetting(name="rescor"):
                return replace(self, rescor=other.value)
            case CorrelationSetting():
                return replace(self, mecor=other.value)
        raise ModelError(f"Only bf(), lf(), nlf(), set_rescor() and set_mecor() can be added to bf(), not {other!r}.")

    @property
    def main(self) -> str:
        return self.responses[0].text

    @property
    def additionals(self) -> tuple[str, ...]:
        return tuple(self.get_all_formulas()[1:])

    def get_all_formulas(self) -> list[str]:
        return [part.text for response in self.responses for part in (response, *response.parameters)]  # type: ignore[attr-defined]


def bf(formula: str, *more: str | ParameterFormula, family: Any = None, nl: bool = False) -> Formulas:
    """The formula of one response. Join several with `+`; the first is the outcome.

    `more` holds formulas for distributional parameters (`"sigma ~ x"`) or, with `nl=True`, for the
    parameters of the non-linear `formula`.
    """
    parameters = tuple(part if isinstance(part, ParameterFormula) else lf(part) for part in more)
    return Formulas((ResponseFormula(formula, parameters, family, nl),))


def lf(formula: str) -> ParameterFormula:
    """A linear formula for a parameter, to pass to or add to `bf()`."""
    return ParameterFormula(formula)


def nlf(formula: str) -> ParameterFormula:
    """A non-linear formula for a parameter, to pass to or add to `bf()`."""
    return ParameterFormula(formula, nl=True)


def set_rescor(rescor: bool = True) -> CorrelationSetting:
    """Add to `bf()` to correlate the residuals of all responses. They are independent by default."""
    return CorrelationSetting("rescor", bool(rescor))


def set_mecor(mecor: bool = True) -> CorrelationSetting:
    """Add `set_mecor(False)` to `bf()` to make latent variables independent. They are correlated by default."""
    return CorrelationSetting("mecor", bool(mecor))
