"""Keeps parameter names distinct, whatever the columns are called."""

from dataclasses import replace

from latentmundlak.design.records import Design, Variable


def separate_names(design: Design) -> None:
    """A column spelt like a family's parameter is back-quoted; a sub-model that clashes gets a longer prefix."""
    taken = {"chain", "draw", "__obs__", "__row__", *(f"{':'.join(group)}__factor_dim" for group in design.groups())}
    outcome = design.outcome
    if outcome.name in taken | _fixed_names(outcome):
        outcome.spec = replace(outcome.spec, response=replace(outcome.spec.response, name=f"`{outcome.name}`"))
    taken.add(outcome.name)
    for variable in design.variables.values():
        while variable.prefix and taken & (_fixed_names(variable) | _slope_names(variable)):
            for _, linear in variable.linear_predictors():
                linear.prefix = f"{variable.prefix}_{linear.prefix.removeprefix(variable.prefix)}"
            variable.prefix += "_"
        taken |= _fixed_names(variable)
        for _, linear in reversed(list(variable.linear_predictors())):
            for term in linear.slopes:
                while linear.prefix + term.name in taken:
                    term.name = f"`{term.name}`"
                taken.add(linear.prefix + term.name)


def _slope_names(variable: Variable) -> set[str]:
    return {linear.prefix + term.name for _, linear in variable.linear_predictors() for term in linear.slopes}


def _fixed_names(variable: Variable) -> set[str]:
    names = {variable.prefix + name for name in variable.family_parameters}
    if variable.spec.is_latent or variable.spec.allows_gaps:
        names |= {variable.true_name, *map(variable.mean_name, variable.spec.mean_groups)}
    for _, linear in variable.linear_predictors():
        names |= {f"{linear.prefix}Intercept", *(f"{linear.prefix}{t.name}_dim" for t in linear.slopes if t.levels)}
        names |= {f"{linear.prefix}{e.name}{end}" for e in linear.effects for end in ("", "_sigma", "_offset")}
    return names
