"""A model's formulas as one description of responses and their predictors."""

from dataclasses import dataclass, field
from typing import Any

from formulae import expr
from formulae import terms as formulae_terms

from latentmundlak.errors import ModelError, near_miss
from latentmundlak.formula.algebra import TermResolver, linear_spec
from latentmundlak.formula.arguments import bound_arguments, column_name, truth_value
from latentmundlak.formula.calls import (
    Lazy,
    Special,
    column_names,
    specials,
)
from latentmundlak.formula.containers import Formulas, ResponseFormula
from latentmundlak.formula.resolver import LazyResolver, sum_of
from latentmundlak.formula.syntax import MAX_DEPTH, Syntax, is_operation, name_of, parse, place_of, summands, unwrapped
from latentmundlak.formula.terms import FormulaeTerm, LinearSpec, expressions_of

# The arguments of each addition term in `y | ...`, and how many are required.
_ADDITIONS = {
    "mi": (("sdy",), 0),
    "se": (("x", "sigma"), 1),
    "trials": (("x",), 1),
    "subset": (("x",), 1),
    "index": (("x",), 1),
    "cens": (("x", "y2"), 1),
    "trunc": (("lb", "ub"), 0),
    "weights": (("x",), 1),
}
# The role of each argument of the additions that say how a response was recorded.
RECORDED = {
    "cens": {"y2": "limit", "x": "status"},
    "trunc": {"lb": "lower", "ub": "upper"},
    "weights": {"x": "weights"},
}

type Recorded = tuple[tuple[str, Lazy | None], ...]  # each column's role and, if it is written, its expression


@dataclass(frozen=True)
class NonlinearSpec:
    """Arithmetic on columns, latent values and other parameters."""

    expression: Lazy

    def expressions(self) -> list[Lazy]:
        return [self.expression]

    def factors(self) -> list[Lazy]:
        return []


type PredictorSpec = LinearSpec | NonlinearSpec


@dataclass(frozen=True)
class Additions:
    """What follows the bar in `y | mi(se) + subset(flag)`."""

    mi: bool = False
    measurement_se: Lazy | None = None
    residual_se: Lazy | None = None
    keeps_sigma: bool = True
    trials: Lazy | None = None
    subset: Lazy | None = None
    index: str | None = None
    recorded: Recorded = ()

    def expressions(self) -> list[Lazy]:
        own = (self.measurement_se, self.residual_se, self.trials, self.subset, *(lazy for _, lazy in self.recorded))
        return [lazy for lazy in own if lazy is not None]


@dataclass(frozen=True)
class ResponseSpec:
    name: str
    term: FormulaeTerm
    family: Any = None
    additions: Additions = Additions()
    main: PredictorSpec | None = None  # None asks for the default sub-model
    parameters: dict[str, PredictorSpec] = field(default_factory=dict)

    @property
    def expression(self) -> Lazy:
        return expressions_of(self.term)[0]

    def predictors(self) -> list[PredictorSpec]:
        return [*filter(None, [self.main]), *self.parameters.values()]

    def predictor_expressions(self) -> list[Lazy]:
        return [lazy for predictor in self.predictors() for lazy in predictor.expressions()]

    def factor_expressions(self) -> list[Lazy]:
        return [lazy for predictor in self.predictors() for lazy in predictor.factors()]

    def specials(self) -> list[Special]:
        return [special for lazy in self.predictor_expressions() for special in specials(lazy)]

    def all_expressions(self) -> list[Lazy]:
        return [
            self.expression,
            *self.additions.expressions(),
            *self.predictor_expressions(),
            *self.factor_expressions(),
        ]

    def names(self) -> list[str]:
        """Every name that the response's formulas look up."""
        found = [name for lazy in self.all_expressions() for name in column_names(lazy)]
        return list(dict.fromkeys([*found, *filter(None, [self.additions.index])]))


@dataclass(frozen=True)
class Description:
    responses: tuple[ResponseSpec, ...]
    rescor: bool
    mecor: bool

    def specials(self) -> list[Special]:
        return [special for response in self.responses for special in response.specials()]

    @property
    def is_plain(self) -> bool:
        """Whether Bambi would accept the formula."""
        outcome = self.responses[0]
        return (
            len(self.responses) == 1
            and not self.specials()
            and outcome.additions == Additions()
            and all(isinstance(p, LinearSpec) and not any(t.label for t in p.group) for p in outcome.predictors())
        )


def describe(formulas: Formulas, shadowed: frozenset[str] = frozenset()) -> Description:
    """Parse every formula. `shadowed` names the special terms for which the caller has a function of their own."""
    responses = tuple(_response(formula, shadowed) for formula in formulas.responses)
    names = [response.name for response in responses]
    for name in names:
        if names.count(name) > 1:
            raise ModelError(f"{name!r} is the response of two formulas. Give each response one bf().")
    return Description(responses, formulas.rescor, formulas.mecor)


def _response(formula: ResponseFormula, shadowed: frozenset[str]) -> ResponseSpec:
    left, right = parse(formula.text, add_intercept=not formula.nl)
    additions = Additions()
    if is_operation(left, "PIPE"):
        left, additions = left.left, _additions(left.right, shadowed)
    left = unwrapped(left)
    is_single = isinstance(left, (expr.Variable, expr.QuotedName, expr.Call, expr.Literal))
    term = TermResolver(left, shadowed, is_response=True).resolve() if is_single else None
    if not isinstance(term, formulae_terms.Term):
        raise place_of(left).error("The response is one column or call. Join several as bf(...) + bf(...).")
    for special in specials(expressions_of(term)[0]):
        if special.is_latent:
            raise special.place.error(f"{special} cannot be a response. For its sub-model, write '{special.x} ~ ...'.")
    parameters: dict[str, PredictorSpec] = {}
    for part in formula.parameters:
        names, tree = parse(part.text, add_intercept=not part.nl)
        for kind, named in summands(names):
            name = name_of(named)
            if name is None or kind != "PLUS":
                raise place_of(named).error("The response must be a name: that of a parameter, as in 'sigma ~ x'.")
            if name in parameters:
                raise place_of(named).error(f"The parameter {name!r} has two formulas.")
            parameters[name] = _predictor(tree, part.nl, shadowed)
    main = _predictor(right, formula.nl, shadowed)
    return ResponseSpec(term.name, term, formula.family, additions, main, parameters)


def _predictor(tree: Syntax, is_nonlinear: bool, shadowed: frozenset[str]) -> PredictorSpec:
    if not is_nonlinear:
        return linear_spec(tree, shadowed)
    resolver = LazyResolver(tree, shadowed)
    (_, first), *others = summands(tree)
    if len(others) > MAX_DEPTH:
        raise place_of(tree).error(f"A non-linear formula adds at most {MAX_DEPTH} parts. Move some to a parameter.")
    expression = first.accept(resolver)
    for kind, part in others:
        expression = sum_of(expression, part.accept(resolver), kind)
    return NonlinearSpec(expression)


def _additions(tree: Syntax, shadowed: frozenset[str]) -> Additions:
    found: dict[str, dict[str, Syntax]] = {}
    for kind, call in summands(tree):
        name = name_of(call.callee) if isinstance(call, expr.Call) and kind == "PLUS" else None
        if name is None or name not in _ADDITIONS:
            known = ", ".join(f"{addition}()" for addition in _ADDITIONS)
            raise place_of(call).error(f"After 'y |' come {known}.{near_miss(name or '', _ADDITIONS)}")
        if name in found:
            raise place_of(call).error(f"{name}() appears twice after the bar.")
        found[name] = bound_arguments(call, *_ADDITIONS[name], synonyms={"se": "sdy"})
        if name == "trunc" and not found[name]:
            raise place_of(call).error("trunc() needs lb= or ub=.")

    def value(addition: str, key: str = "x") -> Lazy | None:
        argument = found.get(addition, {}).get(key)
        lazy = None if argument is None else LazyResolver(argument, shadowed).resolve()
        if lazy is not None and specials(lazy):
            raise place_of(argument).error(f"{addition}() takes data, not {specials(lazy)[0]}.")
        return lazy

    return Additions(
        mi="mi" in found,
        measurement_se=value("mi", "sdy"),
        residual_se=value("se"),
        keeps_sigma="se" not in found or ("sigma" in found["se"] and truth_value(found["se"]["sigma"], "sigma")),
        trials=value("trials"),
        subset=value("subset"),
        index=column_name(found["index"]["x"], "index()") if "index" in found else None,
        recorded=tuple(
            (role, value(name, key)) for name in RECORDED if name in found for key, role in RECORDED[name].items()
        ),
    )
