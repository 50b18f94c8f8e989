"""Default priors that follow the data: a predictor's scale, shared out among its columns."""

from typing import NamedTuple

import numpy as np
from bambi import Prior

from latentmundlak.compat import adapter
from latentmundlak.design.columns import Term
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.priors.scales import WIDTH, Response, Scale
from latentmundlak.priors.slots import Slot

_CHUNK = 8_192  # rows
_USUAL_OVERLAP = 1.5  # so that a prior grows only once the other columns explain 84% of its column's variance
_COLLINEAR = 1e-10  # a direction with less of the columns' variance is rounding, and only its prior identifies it


def follow_data(design: Design, variable: Variable, slots: list[Slot]) -> None:
    """Replace the typical priors of one variable's slots."""
    response = Response(variable, design.sample)
    for slot in slots:
        if slot.kind == "scalar":
            slot.typical = response.scalar_prior(slot.parameter) or slot.typical
    thresholds = [slot for slot in slots if slot.parameter == "threshold" and variable.coding.is_ordinal]
    for name, predictor in variable.predictors.items():
        linear = predictor if isinstance(predictor, Linear) else Linear("", [], [])
        if name in variable.family_parameters and (scale := response.scale(name)):
            _share_out(scale, linear, [slot for slot in slots if slot.linear is linear] + thresholds)


def _share_out(scale: Scale, linear: Linear, slots: list[Slot]) -> None:
    anchor = next((slot for slot in slots if slot.kind in ("intercept", "scalar")), None)
    slopes = {slot.term: slot for slot in slots if slot.kind == "slope"}
    overlap = _overlap(linear.slopes, is_centred=anchor is not None)
    centre, uncertainty = np.mean(scale.centre), 0.0  # the latter is what the slopes add to the intercept's variance
    for term, inflation, share in zip(linear.slopes, overlap.inflations, overlap.shares, strict=True):
        # Less is known of a latent term, so a narrow prior would pull a real contextual effect towards zero.
        is_wide = scale.has_heavy_tails and bool(term.factors)
        alone, skew = _per_unit(term, *((scale.intercept,) * 2 if is_wide else (scale.slope, scale.step)))
        sd = np.hypot(alone * inflation, np.ptp(scale.centre) * share)
        kind = {"name": "StudentT", "nu": 3} if scale.has_heavy_tails and not is_wide else {"name": "Normal"}
        slopes[term].typical = Prior(**kind, mu=centre * share + 0.0, sigma=sd)
        uncertainty += np.square(alone * skew if linear.is_centred else sd * term.means).sum()
    if anchor is not None:
        # Together, the thresholds weigh as much as one intercept.
        count = np.size(scale.centre) if anchor.kind == "scalar" else 1
        anchor.typical.update(mu=scale.centre, sigma=np.sqrt(count * (scale.intercept**2 + uncertainty)))
    _scale_groups(scale, [slot for slot in slots if slot.kind == "group"], abs(centre) * overlap.leftover)
    for slot in slots:
        if slot.kind == "hsgp" and slot.term:
            slot.typical = _kernel_priors(slot.term, scale.group / WIDTH)


def _kernel_priors(term: Term, unit: float) -> dict[str, Prior]:
    """Bambi's, in the predictor's units. It rescales the inputs only under its own priors, unless it is told to."""
    automatic = adapter.hsgp_term(term.source, None, "")
    sigma, length = automatic.prior["sigma"], automatic.prior["ell"]
    sigma.update(lam=sigma.args["lam"] / unit)
    length.update(beta=length.args["beta"] * (automatic.maximum_distance if automatic.scale is None else 1))
    return {"sigma": sigma, "ell": length}


def _scale_groups(scale: Scale, slots: list[Slot], leftover: float) -> None:
    """Group intercepts may have to supply a `leftover` of the centre, or undo their slopes far from the origin."""
    effects = {slot.effect: slot.typical.args["sigma"] for slot in slots if slot.effect}
    step = scale.step and scale.group
    sds = {effect: _per_unit(effect.term, scale.group, step)[0] for effect in effects if effect.term.is_slope}
    for effect, prior in effects.items():
        partners = [e for e in sds if effect.label is not None and (e.group, e.label) == (effect.group, effect.label)]
        at_origin = np.sqrt(sum(np.square(sds[e] * e.term.means).sum() for e in partners)) / WIDTH
        prior.update(sigma=sds.get(effect, max(scale.group, at_origin, leftover)))


def _per_unit(term: Term, width: float, step: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's prior sd, and how far its outliers have drawn its mean from the typical row."""
    spreads, skews = term.plug_in.std(axis=0), np.zeros(term.width)
    for index, column in enumerate(term.plug_in.T if step else ()):
        low, high = column.min(), column.max()
        if step and ((column == low) | (column == high)).all():
            spreads[index] = (high - low) * width / step
            continue
        # Where the link flattens out, rows far from the rest do not bound the slope.
        distances = np.abs(column - (median := np.median(column)))
        bulk = 2 * np.median(distances[distances > 1e-6 * spreads[index]])
        if bulk < spreads[index]:
            spreads[index], skews[index] = bulk, term.means[index] - median
    # A combination of levels that never occurs has a column without spread.
    return width / np.where(spreads > 0, spreads, min(spreads[spreads > 0], default=1)), skews


class _Overlap(NamedTuple):
    inflations: list[np.ndarray]  # by which each term's prior sds must grow
    shares: list[np.ndarray]  # without an intercept: the coefficients that come closest to a column of ones
    leftover: float  # the root mean square of what they miss


def _overlap(terms: list[Term], is_centred: bool) -> _Overlap:
    """A slope can reach the predictor's sd over that of the part of its column that the other columns leave.

    For a year beside its square, that is a thousand times what either column's own sd suggests.
    """
    if not terms:
        return _Overlap([], [], float(not is_centred))
    means = np.concatenate([term.means for term in terms])
    size = len(terms[0].plug_in)
    chunks = (
        np.hstack([t.plug_in[at : at + _CHUNK] for t in terms]) - means * is_centred for at in range(0, size, _CHUNK)
    )
    products = sum(chunk.T @ chunk for chunk in chunks) / size
    sds = np.concatenate([term.plug_in.std(axis=0) for term in terms])
    norms = np.where(sds > 1e-14 * np.abs(means), np.sqrt(np.diag(products)), np.inf)
    lengths = np.outer(norms, norms)
    inverse = np.linalg.pinv(products / lengths, _COLLINEAR, hermitian=True) / lengths
    inflations = np.maximum(1, sds * np.sqrt(np.abs(np.diag(inverse))) - _USUAL_OVERLAP)
    shares = np.zeros_like(means) if is_centred else np.where(abs(inverse @ means) * sds > 1e-8, inverse @ means, 0)
    ends = np.cumsum([term.width for term in terms])[:-1]
    leftover = 0.0 if is_centred else float(np.sqrt(max(0, 1 - shares @ means)))
    return _Overlap(np.split(inflations, ends), np.split(shares, ends), leftover)
