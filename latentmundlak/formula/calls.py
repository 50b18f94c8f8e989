"""What stands inside a call: formulae's lazy expressions, plus the record of each special term."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formulae.terms.call_resolver import LazyCall, LazyOperator, LazyValue, LazyVariable

from latentmundlak.formula.syntax import Place
from latentmundlak.spec.series import Clock
from latentmundlak.spec.terms import GroupKey

type Lazy = Any  # formulae's lazy classes share no base

# Each special term's arguments in order, and how many of them are required.
SIGNATURES = {
    "between": (("x", "gr"), 2),
    "within": (("x", "gr", "latent"), 2),
    "latent": (("x", "gr", "family", "scale", "trials", "adjusted", "size", "time", "step"), 2),
    "me": (("x", "se", "gr"), 2),
    "mi": (("x", "idx", "gr"), 1),
    "lag": (("x", "gr", "time", "latent", "step"), 3),
    "first": (("x", "gr", "time"), 3),
    "ar": (("time", "gr", "p", "cov", "step"), 2),
    "latent_sd": (("x", "gr"), 2),
    "latent_slope": (("x", "term", "gr"), 3),
}
SPECIAL_NAMES = frozenset(SIGNATURES)
LISTING_KINDS = ("between", "within", "latent")  # these take a list of terms
TRAITS = ("latent_sd", "latent_slope")  # of a group, beside its mean
ALL_MEANS = "all means"  # the kind of between(gr=g), which has no x


@dataclass(frozen=True, eq=False)
class Special:
    """One of this library's terms. formulae evaluates it by looking it up in the data."""

    kind: str
    x: Lazy
    place: Place
    group: GroupKey | None = None
    se: Lazy | None = None
    time: str | None = None
    step: str | float | None = None
    term: Lazy | None = None  # whose slope it is
    idx: str | None = None
    trials: Lazy | None = None
    size: Lazy | None = None
    adjusted: bool = False
    family: str | None = None
    scale: str = "link"
    latent: bool = False
    options: tuple[str, ...] = ()  # as written, for the term's name
    stateful_transform = None  # Bambi asks this of every call

    def __str__(self) -> str:
        return self.spelt(str)

    def spelt(self, spell: Any) -> str:
        x = self.x.x if self.kind == "lag" and "latent=True" in self.options else self.x
        positional = [spell(part) for part in (x, self.se, self.term) if part is not None]
        group = [f"gr={':'.join(self.group)}"] if self.group else []
        return (
            f"{'between' if self.kind == ALL_MEANS else self.kind}({', '.join([*positional, *group, *self.options])})"
        )

    @property
    def variable(self) -> str:
        return str(self.x)

    @property
    def is_latent(self) -> bool:
        """Whether the term's value is unknown, unlike a function of the data."""
        if self.kind == "lag":
            return has_latent(self.x)
        return self.latent or self.is_by_group or self.kind in ("me", "mi")

    @property
    def is_latent_lag(self) -> bool:
        return self.kind == "lag" and self.is_latent

    @property
    def clock(self) -> Clock:
        assert self.group is not None and self.time is not None
        return Clock(self.group, self.time, self.step)

    @property
    def is_by_group(self) -> bool:
        """Whether it is a latent property of each of its groups."""
        return self.kind in ("latent", *TRAITS)

    @property
    def uses_latent_mean(self) -> bool:
        return self.latent or self.kind == "latent"

    def eval(self, data_mask: Any, env: Any) -> Any:
        return data_mask[self]

    def accept(self, visitor: Any) -> list[str]:
        return column_names(self)


def operands(lazy: Lazy) -> list[Lazy]:
    match lazy:
        case LazyOperator():
            return list(lazy.args)
        case LazyCall():
            return [*lazy.args, *lazy.kwargs.values()]
        case Special():
            return [part for part in (lazy.x, lazy.se, lazy.trials, lazy.size) if part is not None]
    return []


def parts(lazy: Lazy, into_latent: bool = True) -> Iterator[Lazy]:
    """The expression and everything in it."""
    yield lazy
    if into_latent or not (isinstance(lazy, Special) and lazy.is_latent):
        for operand in operands(lazy):
            yield from parts(operand, into_latent)


def specials(lazy: Lazy) -> list[Special]:
    return [part for part in parts(lazy) if isinstance(part, Special)]


def has_latent(lazy: Lazy) -> bool:
    return any(special.is_latent for special in specials(lazy))


def column_names(lazy: Lazy) -> list[str]:
    """Every name that the expression looks up, groups and times included."""
    names = [part.name for part in parts(lazy) if isinstance(part, LazyVariable)]
    for special in specials(lazy):
        names += [*(special.group or ()), *filter(None, [special.time, special.idx])]
    return list(dict.fromkeys(names))


def exact_text(lazy: Lazy, quote: str = "`") -> str:
    """Text that tells expressions apart. formulae's own drops parentheses and back-quotes."""

    def spell(part: Lazy) -> str:
        return exact_text(part, quote)

    match lazy:
        case LazyVariable():
            return f"{quote}{lazy.name}{quote}"
        case LazyOperator():
            texts = [f"({spell(arg)})" if isinstance(arg, LazyOperator) else spell(arg) for arg in lazy.args]
            return f"{lazy.symbol}{texts[0]}" if len(texts) == 1 else f" {lazy.symbol} ".join(texts)
        case LazyCall():
            keywords = [f"{key}={spell(value)}" for key, value in lazy.kwargs.items()]
            return f"{lazy.callee}({', '.join([*map(spell, lazy.args), *keywords])})"
        case Special():
            return lazy.spelt(spell)
    return str(lazy)


def literal(lazy: Lazy) -> Any:
    return lazy.value if isinstance(lazy, LazyValue) else None
