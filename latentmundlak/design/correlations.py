"""Finds the sets of correlated group effects and residuals."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Block, GroupTerm, Linear, Member, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.submodels import dependants, uses
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey, Special

MAX_BLOCK = 20


def correlation_blocks(variables: dict[str, Variable], rescor: bool, sample: Sample) -> list[Block]:
    blocks = _labelled_blocks(variables)
    if rescor:
        blocks.append(_residual_block(variables))
    for block in blocks:
        _check_identified(block, variables, sample)
    taken = {member.owner for block in blocks for member in block.members}
    blocks += _latent_blocks(variables, taken)
    for block in blocks:
        if len(block.members) > MAX_BLOCK:
            raise ModelError(f"{block.name} correlates {len(block.members)} effects; the limit is {MAX_BLOCK}.")
    return [block for block in blocks if len(block.members) > 1]


def _check_identified(block: Block, variables: dict[str, Variable], sample: Sample) -> None:
    """A regression and a correlation at one level can be told apart only through an instrument."""
    owners, found = {member.owner for member in block.members}, []
    for variable in variables.values():
        linear = variable.predictors[variable.parent]
        if isinstance(linear, Linear):
            intercepts = {effect for effect in linear.effects if effect.term.kind == "intercept"}
            found += [(variable, linear)] if owners & {variable, *intercepts} else []
    for (user, users), (used, own) in itertools.permutations(found, 2):
        means = [use for use in uses(user, used) if isinstance(use, Special) and use.kind == "latent"]
        instruments = [term for term in own.slopes if term.name not in {other.name for other in users.slopes}]
        if block.group is None:
            regressors = [use for use in uses(user, used) if use not in means]
        else:
            regressors = [mean for mean in means if mean.group == block.group]
            grouping, rows = sample.grouping(block.group), used.measurements(sample).rows.selected
            instruments = [term for term in instruments if not grouping.varies(term.plug_in, rows).any()]
        if regressors and not instruments:
            raise error_at(
                regressors[0],
                f"{block.name} is not identified beside {regressors[0]}: the regression and the correlation describe "
                f"the same dependence. Keep one, or give {used.name} a predictor there that {user.name} lacks.",
            )


def _members(variable: Variable, parameter: str, linear: Linear, effect: GroupTerm) -> list[Member]:
    columns: Sequence[object] = effect.term.levels or (None,)
    outcomes: Sequence[object] = variable.coefficient_levels(parameter) or (None,)
    members = []
    for (column, level), (index, outcome) in itertools.product(enumerate(columns), enumerate(outcomes)):
        inside = ", ".join(str(part) for part in (level, outcome) if part is not None)
        label = f"{linear.prefix}{effect.effect_name}{f'[{inside}]' if inside else ''}|{':'.join(effect.group)}"
        members.append(Member(label, effect, (column, index)))
    return members


def _labelled_blocks(variables: dict[str, Variable]) -> list[Block]:
    blocks: dict[str, Block] = {}
    for variable in variables.values():
        for parameter, linear in variable.linear_predictors():
            for effect in (effect for effect in linear.effects if effect.label is not None):
                block = blocks.setdefault(str(effect.label), Block("cor", effect.group, []))
                if block.group != effect.group:
                    raise ModelError(
                        f"The label |{effect.label}| is on two grouping factors, in {block.members[0].label} and "
                        f"{effect.name}. Effects can correlate only over the same groups; use two labels."
                    )
                block.members += _members(variable, parameter, linear, effect)
    return list(blocks.values())


def in_causal_order(chosen: list[Variable], variables: dict[str, Variable]) -> list[Variable]:
    """Each variable after those that its predictors use. The outcome comes late, to be scored given the others."""
    depth = {v: sum(v in dependants(other, variables) for other in variables.values()) for v in chosen}
    return sorted(chosen, key=lambda variable: (depth[variable], variable.spec.is_outcome))


def _residual_block(variables: dict[str, Variable]) -> Block:
    written = [v for v in variables.values() if v.spec.response.main is not None and not v.spec.is_me]
    if len(written) < 2:
        raise ModelError("set_rescor(True) needs at least two responses.")
    for variable in written:
        spec = variable.spec
        if not variable.coding.is_gaussian or spec.additions.subset is not None or spec.level:
            raise ModelError(
                f"set_rescor(True) needs Gaussian responses on the same rows, without subset() or censoring, "
                f"and {variable.name} ({variable.coding.family.name}) is not one."
            )
    return Block(
        "rescor", None, [Member(v.name, v, rank=written.index(v)) for v in in_causal_order(written, variables)]
    )


def _latent_blocks(variables: dict[str, Variable], taken: set[GroupTerm | Variable]) -> list[Block]:
    """Latent variables on one unit correlate, unless one regresses on the other there."""
    by_unit: dict[GroupKey | None, list[tuple[Variable, Member]]] = defaultdict(list)
    latent = [variable for variable in variables.values() if variable.spec.is_correlated]
    for variable in in_causal_order(latent, variables):
        if variable.coding.is_gaussian and variable not in taken and not variable.spec.is_outcome:
            by_unit[variable.spec.unit].append((variable, Member(variable.name, variable)))
        linear = variable.predictors[variable.parent]
        for effect in linear.effects if isinstance(linear, Linear) else ():
            if effect.term.kind == "intercept" and effect not in taken and not variable.coding.coefficient_levels:
                assert isinstance(linear, Linear)
                by_unit[effect.group].append((variable, _members(variable, variable.parent, linear, effect)[0]))
    blocks = []
    for group, candidates in by_unit.items():
        sets: list[list[tuple[Variable, Member]]] = []
        for variable, member in candidates:
            home = next((s for s in sets if not any(_regresses(variable, other, group) for other, _ in s)), None)
            if home is None:
                sets.append([(variable, member)])
            else:
                home.append((variable, member))
        for found in sets:
            is_me = any(variable.spec.is_me for variable, _ in found)
            kind = "corme" if is_me else "cor" if group else "rescor"
            blocks.append(Block(kind, group, [member for _, member in found]))
    return blocks


def _regresses(first: Variable, second: Variable, group: GroupKey | None) -> bool:
    """Whether either predicts the other within groups (`group` is None) or between them."""
    other_level = "latent" if group is None else "within"
    found = uses(first, second) + uses(second, first)
    return first is second or any(not (isinstance(use, Special) and use.kind == other_level) for use in found)
