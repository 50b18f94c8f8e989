"""Reads the user's choices of names and of parameterisation: `set_alias` and `noncentered`."""

from typing import Any

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, warn
from latentmundlak.graph.parameters import Naming, ParameterTable
from latentmundlak.sampling.plan import Plan
from latentmundlak.support.arguments import require_flags


def with_aliases(table: ParameterTable, aliases: Any) -> Naming:
    """The table's naming, with these aliases too. A dict under a parameter's name holds those of its terms."""
    if not isinstance(aliases, dict):
        raise ModelError(f"'aliases' must be a dictionary, not a {type(aliases)}.")
    old = table.naming
    naming = Naming(dict(old.aliases), {key: dict(value) for key, value in old.hyper_aliases.items()}, old.noncentered)
    design = table.design
    prefixes = {variable.prefix + name: linear.prefix for variable, name, linear in design.linear_predictors()}
    known = {*table.own_names(), *prefixes}
    missing = []
    for outer, value in aliases.items():
        is_nested = isinstance(value, dict) and outer in prefixes
        prefix = prefixes[outer] if is_nested else ""
        # With several formulas, Bambi takes a bare 'sigma' for the family's parameter alone.
        reaches_terms = is_nested or len(design.outcome.predictors) == 1
        for name, alias in value.items() if is_nested else [(outer, value)]:
            if not isinstance(name, str) or not isinstance(alias, str):
                raise ModelError(f"A name and its alias must be strings, unlike {name!r} and {alias!r}.")
            full = name if is_nested and name == outer else prefix + name
            groups = [s for s in table.slots.values() if s.effect and s.linear and s.linear.prefix == prefix]
            is_hyperprior = reaches_terms and any(name in slot.prior.args for slot in groups)
            if is_hyperprior:
                naming.hyper_aliases.setdefault(prefix, {})[name] = alias
            if full in known:
                naming.aliases[full] = alias
            elif not is_hyperprior:
                missing.append(name)
    _warn_about(missing)
    return naming


def check_noncentered(design: Design, noncentered: Any) -> None:
    if not isinstance(noncentered, dict):
        require_flags(noncentered=noncentered)
        return
    valid = {v.prefix + name for v in design.variables.values() for name in (*v.family_parameters, *v.predictors)}
    if unknown := set(noncentered) - valid:
        raise ModelError(
            f"Unknown component name(s) in `noncentered`: {sorted(unknown, key=str)}. "
            f"Valid component names for this model: {sorted(valid)}."
        )
    require_flags(**{f"noncentered[{name!r}]": value for name, value in noncentered.items()})


def check_distinct(plan: Plan) -> None:
    """An alias may not take another variable's name."""
    table, outcome = plan.table, plan.table.design.outcome
    names = [parameter.name for parameter in table.parameters] + list(plan.outputs)
    names += [table.naming.of(name) for name in (outcome.name, *outcome.predictors)]
    for alias in table.naming.aliases.values():
        if names.count(alias) > 1:
            raise ModelError(f"The alias {alias!r} would be the name of two variables. Choose another.")


def _warn_about(missing: list[str]) -> None:
    if len(missing) > 5:
        warn(f"There are {len(missing)} names that do not match any terms, so their aliases were not assigned.")
    elif missing:
        warn(f"The following names do not match any terms, their aliases were not assigned: {', '.join(missing)}")
