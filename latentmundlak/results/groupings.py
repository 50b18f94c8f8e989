"""The groupings that a model names, and those that a user asks for."""

from typing import Any

from latentmundlak.design.records import Design
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError, near_miss
from latentmundlak.formula.calls import GroupKey
from latentmundlak.support.arguments import require


def groupings_of(design: Design) -> list[GroupKey]:
    """Those with effects, latent values or observed means, the finest first."""
    specials = (special for variable in design.variables.values() for special in variable.spec.response.specials())
    keys = dict.fromkeys([*design.groups(), *(special.group for special in specials if special.group)])
    return sorted(keys, key=lambda key: -design.sample.grouping(key).size)


def grouping_named(sample: Sample, argument: str, text: Any) -> GroupKey:
    """The grouping that an argument names: a column, or 'a:b'."""
    require(isinstance(text, str), argument, "the name of a column, or 'a:b'", text)
    columns = sample.frame.columns
    key = (text,) if text in columns or text in sample.factors else tuple(text.split(":"))
    for name in (name for name in key if name not in sample.factors):
        if name not in columns:
            raise ModelError(f"{argument}={text!r} is not a column of the data.{near_miss(name, columns)}")
        if sample.gaps(name).any():
            raise ModelError(f"{argument}={text!r} is missing in rows {sample.row_labels(sample.gaps(name))}.")
    return key


def nested_in(design: Design, key: GroupKey) -> list[GroupKey]:
    """The grouping, then those of the model that lie in it, each inside the one before."""
    sample, chain = design.sample, [key]
    for group in sorted(design.groups(), key=lambda group: sample.grouping(group).size):
        if sample.nests(group, chain[-1]):
            chain.append(group)
    return chain
