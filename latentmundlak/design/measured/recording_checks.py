"""Refuses censoring, truncation and weights that contradict themselves, the data or the rest of the model."""

import numpy as np

from latentmundlak.compat import adapter
from latentmundlak.design.measured.limits import bounds_of, censored_range, support_of
from latentmundlak.design.measured.recording import INTERVAL, LEFT, RIGHT, bare
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError, warn

# Counts of repeated rows are whole and mostly small. Survey weights are seldom both.
_LARGEST_USUAL_WEIGHT = 10

_ONCE = {"status": "censored", "lower": "truncated", "weights": "weighted"}


def check_recording(variable: Variable, sample: Sample, is_plain: bool) -> None:
    spec, coding, measured = variable.spec, variable.coding, variable.measurements(sample)
    lazy, recording = spec.response.expression, coding.recording
    written = [role for role, _ in bare(spec, sample.env).additions.recorded]
    for role, word in _ONCE.items():
        if written.count(role) > 1:
            raise error_at(lazy, f"{spec.name} is {word} twice. Combine the two into one.")
    if recording.has_limits and not (coding.shape in ("scalar", "trials") and adapter.has_cdf(coding.family)):
        raise error_at(lazy, f"The {coding.family.name} family has no distribution function to censor or truncate.")
    if recording.has_limits and measured.response.ndim > 1 and coding.shape == "scalar":
        raise error_at(lazy, f"Only a response of one column can be censored or truncated, not {spec.name}.")
    if recording.is_censored and spec.additions.measurement_se is not None:
        raise error_at(lazy, f"{spec.name} cannot be both censored and measured with error.")
    if recording.is_truncated and spec.is_centred:
        raise error_at(
            lazy, f"{spec.name} is truncated, so its latent mean is not the mean of its rows. Do not centre it."
        )
    is_used = spec.has_true_value or spec.is_centred
    is_sampled = spec.additions.measurement_se is not None or (is_used and measured.is_censored.any())
    if recording.is_weighted and is_sampled and not coding.is_gaussian:
        raise error_at(lazy, f"Weights cannot apply to the unknown true values of {spec.name}. Repeat its rows.")
    check_recorded_values(variable, sample, is_bambis=is_plain and not coding.has_own_density)
    statuses = set(measured.column("status")[measured.observed])
    if not is_plain and statuses in ({LEFT}, {RIGHT}):
        raise error_at(lazy, f"{spec.name} is censored on the same side in every row, so it cannot be modelled.")
    if recording.is_weighted:
        _check_total_weight(variable, measured.weights[measured.observed])


def check_recorded_values(variable: Variable, sample: Sample, is_bambis: bool = False) -> None:
    """What must hold in each row, of new data too."""
    coding, measured, name = variable.coding, variable.measurements(sample), variable.name

    def refuse(is_odd: np.ndarray, fault: str, remedy: str = "") -> None:
        if (is_odd := is_odd & measured.observed).any():
            raise error_at(variable.spec.response.expression, f"{fault}; see rows {measured.labels(is_odd)}.{remedy}")

    weights, status = measured.weights, measured.column("status")
    refuse(~(np.isfinite(weights) & (weights >= 0)), f"Weights must be positive or 0, and finite, for {name}")
    if not coding.recording.has_limits:
        return
    refuse(np.isnan(status), f"The status of {name} is missing")
    if "limit" not in coding.recording.roles:
        refuse(
            status == INTERVAL,
            f"The status 'interval', or 2, of {name} needs the interval's upper end",
            " Write 'y | cens(status, upper)' or censored(y, upper, status). An observed event has the status 0.",
        )
    refuse(np.isnan(measured.column("limit")) & (status == INTERVAL), f"The upper end of {name}'s interval is missing")
    bounds, support = bounds_of(variable, measured, measured.observed), support_of(coding, measured.trials)
    allowed, censored = bounds & support, censored_range(coding, measured)
    refuse(allowed.low >= allowed.high, f"The bounds of {name} leave no value that its family can give")
    refuse(censored.low >= censored.high, f"The upper end of {name}'s interval must be above its lower end")
    is_outside = measured.is_exact & ~bounds.allows(measured.primary, coding)
    if is_bambis and is_outside.any():  # Bambi builds such a model, in which the data has no probability
        warn(f"{name} lies outside its bounds in rows {measured.labels(is_outside)}, so the model cannot be fitted.")
    refuse(is_outside & (not is_bambis), f"{name} lies outside its bounds")
    possible = allowed & censored
    refuse(possible.low >= possible.high, f"{name} is censored to values outside its bounds or its family's range")


def require_likelihood(variable: Variable) -> None:
    if variable.coding.builtin == "fractional":
        raise ModelError(
            f"The fractional family gives {variable.name} a quasi-likelihood, whose scores mean nothing from one model "
            "to the next. Compare the errors of predict() on rows that were held out."
        )


def _check_total_weight(variable: Variable, weights: np.ndarray) -> None:
    if not weights.any():
        raise ModelError(f"The weights of {variable.name} are 0 in every row.")
    if (weights % 1).any() or weights.mean() > _LARGEST_USUAL_WEIGHT:
        warn(
            f"The weights of {variable.name} say how many times each row was observed, so the fit counts "
            f"{weights.sum():,.0f} rows where the data has {len(weights):,}. If they are survey or inverse-probability "
            "weights, its intervals are wrong, even after rescaling them. Pass those to Model as sampling_weights='w' "
            "or, by level, as sampling_weights={'rows': 'w', 'school': 'W'}."
        )
