"""Rewrites responses and `latent()`, `me()` and `mi()` terms into one record per modelled variable."""

from dataclasses import dataclass, replace

from formulae.terms.call_resolver import LazyValue

from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import TRAITS, GroupKey, Lazy, Special, exact_text
from latentmundlak.formula.description import Additions, Description, ResponseSpec
from latentmundlak.formula.terms import single_term


@dataclass(frozen=True)
class VariableSpec:
    """A variable with a likelihood: the outcome, a further response, or what a latent term is about."""

    response: ResponseSpec
    is_outcome: bool = False
    unit: GroupKey | None = None  # one true value per group rather than per row
    counted_by: GroupKey | None = None  # a response that a group's rows repeat is one observation
    has_true_value: bool = False  # the true value enters a predictor
    mean_groups: tuple[GroupKey, ...] = ()  # where its latent mean is used
    adjusted: frozenset[GroupKey] = frozenset()  # where that mean holds at the covariates' grand means
    sizes: tuple[tuple[GroupKey, Lazy], ...] = ()  # where it is the mean of so many members
    is_centred: bool = False  # its deviation from a latent mean enters a predictor
    has_traits: bool = False  # its groups' sds or slopes enter a predictor
    own_lag: Special | None = None  # its latent-centred autoregression
    is_correlated: bool = False  # with the other such variables on its unit
    is_me: bool = False  # brms addresses its priors as meanme and sdme

    @property
    def name(self) -> str:
        return self.response.name

    @property
    def additions(self) -> Additions:
        return self.response.additions

    @property
    def level(self) -> GroupKey | None:
        """The groups that each have one value, if not the rows."""
        return self.unit or self.counted_by

    @property
    def latent_lags(self) -> list[Special]:
        return [special for special in self.response.specials() if special.is_latent_lag]

    @property
    def centred_groups(self) -> tuple[GroupKey, ...]:
        """Where its latent mean is used, be it only to centre its own lag."""
        own = self.own_lag.group if self.own_lag else None
        return tuple(dict.fromkeys([*self.mean_groups, *filter(None, [own])]))

    @property
    def is_latent(self) -> bool:
        return self.has_true_value or self.has_traits or bool(self.mean_groups)

    @property
    def allows_gaps(self) -> bool:
        return self.additions.mi


def variables_of(description: Description) -> dict[str, VariableSpec]:
    """The outcome first."""
    variables = {
        response.name: VariableSpec(response, is_outcome=index == 0)
        for index, response in enumerate(description.responses)
    }
    first_uses: dict[str, Special] = {}
    first_means: dict[tuple[str, GroupKey | None], Special] = {}
    for response in description.responses:
        own_lags = _own_lags(response)
        if own_lags:
            variables[response.name] = replace(variables[response.name], own_lag=own_lags[0])
        for special in response.specials():
            if special.kind == "lag" or not special.is_latent or any(special is lag.x for lag in own_lags):
                continue
            if special.variable == response.name:
                raise special.place.error(f"{special} is in the formula of {response.name} itself, which is a cycle.")
            if special.kind in TRAITS:
                variables[special.variable] = _with_traits(variables.get(special.variable), special)
                continue
            unwritten = VariableSpec(ResponseSpec(special.variable, single_term(special.x)))
            variable = variables.get(special.variable, unwritten)
            if exact_text(variable.response.expression) != exact_text(special.x):
                raise special.place.error(f"Two different variables are both named {variable.name}. Make one a column.")
            if special.kind == "latent":
                _check_same_mean(first_means.setdefault((special.variable, special.group), special), special)
            if special.uses_latent_mean:
                variables[special.variable] = _with_mean(variable, special)
            else:
                _check_same_use(first_uses.setdefault(special.variable, special), special)
                variables[special.variable] = _with_true_value(variable, special)
    for variable in variables.values():
        _check_units(variable)
    if not description.mecor:
        return {name: replace(variable, is_correlated=False) for name, variable in variables.items()}
    return variables


def _own_lags(response: ResponseSpec) -> list[Special]:
    lags = [s for s in response.specials() if s.is_latent_lag and s.x.variable == response.name]
    for lag in lags:
        if lag.clock != lags[0].clock:
            raise lag.place.error(f"{response.name} can have one autoregression, not both {lags[0]} and {lag}.")
    return lags


def _with_traits(variable: VariableSpec | None, special: Special) -> VariableSpec:
    if variable is None or variable.response.main is None:
        raise special.place.error(f"{special} needs a formula for {special.x}. Add one with + bf('{special.x} ~ ...').")
    return replace(variable, has_traits=True)


def _with_mean(variable: VariableSpec, special: Special) -> VariableSpec:
    response = variable.response
    if special.family is not None:
        if getattr(response.family, "name", response.family) not in (None, special.family):
            raise special.place.error(f"{variable.name} is given two families; keep one.")
        response = replace(response, family=response.family or special.family)
    if special.trials is not None:
        if _value_text(response.additions.trials or special.trials) != _value_text(special.trials):
            raise special.place.error(f"{variable.name} is given two different trials; keep one.")
        additions = replace(response.additions, trials=special.trials)
        response = replace(response, additions=additions, family=response.family or "binomial")
    assert special.group is not None
    groups = tuple(dict.fromkeys([*variable.mean_groups, special.group]))
    if special.adjusted:
        variable = replace(variable, adjusted=variable.adjusted | {special.group})
    if special.size is not None:
        variable = replace(variable, sizes=tuple({special.group: special.size, **dict(variable.sizes)}.items()))
    is_centred = variable.is_centred or special.latent
    return replace(variable, response=response, mean_groups=groups, is_correlated=True, is_centred=is_centred)


def _with_true_value(variable: VariableSpec, special: Special) -> VariableSpec:
    additions, is_written = variable.additions, variable.response.main is not None
    if special.kind == "me":
        if is_written and additions.mi:
            raise special.place.error(f"{variable.name} is a response with mi(), so use it as mi({variable.name}).")
        additions = replace(additions, measurement_se=special.se)
    elif is_written and not additions.mi:
        raise special.place.error(f"{special} needs its formula to allow gaps: write '{variable.name} | mi() ~ ...'.")
    else:
        additions = replace(additions, mi=True)
    if special.idx is not None and special.group is not None:
        raise special.place.error(f"{special} takes gr= or idx=, not both.")
    if special.idx is not None and additions.index is None:
        raise special.place.error(f"{special} needs index() in the formula of {variable.name}, to match idx= against.")
    if special.idx is None and additions.subset is not None:
        raise special.place.error(
            f"{variable.name} has subset(), so rows do not align. Give it index(key) and write mi(..., idx=key)."
        )
    return replace(
        variable,
        response=replace(variable.response, additions=additions),
        unit=(special.idx,) if special.idx else special.group,
        has_true_value=True,
        is_me=special.kind == "me",
        is_correlated=variable.is_correlated or special.kind == "me" or not is_written,
    )


def _check_same_mean(first: Special, special: Special) -> None:
    if (first.adjusted, _value_text(first.size)) != (special.adjusted, _value_text(special.size)):
        raise special.place.error(f"{first} and {special} give {first.variable} two different means; keep one.")
    if special.size is not None and (special.adjusted or special.scale == "sd"):
        raise special.place.error(f"{special} is refused: size= works with neither adjusted=True nor scale='sd'.")


def _check_same_use(first: Special, special: Special) -> None:
    def identity(use: Special) -> tuple[object, ...]:
        return use.kind, use.group, use.idx, _value_text(use.se)

    if identity(first) != identity(special):
        raise special.place.error(f"{first} and {special} give {first.variable} two different true values; keep one.")


def _value_text(lazy: Lazy | None) -> object:
    return lazy.value if isinstance(lazy, LazyValue) else lazy and exact_text(lazy)


def _check_units(variable: VariableSpec) -> None:
    if variable.is_outcome and variable.unit is not None:
        raise ModelError(f"The outcome {variable.name} has one value per row. Put its formula after another.")
    if variable.mean_groups and variable.additions.subset is not None and variable.unit is None:
        raise ModelError(f"The exposure {variable.name} cannot have subset(). Mark its gaps with '| mi()' instead.")
