"""A diary study in which an exposure and the outcome each depend on the last prompt."""

import math
import numbers
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError
from latentmundlak.studies.designs import generator_of
from latentmundlak.support.arguments import require, require_count

LAG_X, LAG_Y = (f"lag({name}, gr=id, time=t, latent=True)" for name in "XY")
_SETTLING = 200  # prompts before the first


def diary(
    people: int = 100,
    prompts: int = 50,
    *,
    missed: float = 0.2,
    inertia: float = 0.3,
    lagged: float = 0.2,
    within: float = 0.0,
    contextual: float = 0.5,
    exposure_inertia: float = 0.3,
    feedback: float = 0.0,
    slope_sd: float = 0.0,
    log_sd: float = 0.0,
    exposure_sd: float = 0.8,
    group_sd: float = 0.7,
    seed: Any = None,
) -> pd.DataFrame:
    """People who miss the share `missed` of their prompts, with columns `id`, `t`, `Y`, `X` and the true mean `Ug`.

    About their means, `Y` depends on its last value (`inertia`), on the last `X` (`lagged`) and on the present `X`
    (`within`); `X` on its last value (`exposure_inertia`) and on the last `Y` (`feedback`). Those four lagged effects
    vary between people with sd `slope_sd`, and the logs of both residual sds about zero with sd `log_sd`. `Ug` has sd
    `exposure_sd`. The mean of `Y` is `(within + contextual) * Ug` plus an intercept with sd `group_sd`.
    """
    effects = {"inertia": inertia, "lagged": lagged, "within": within, "contextual": contextual}
    effects |= {"exposure_inertia": exposure_inertia, "feedback": feedback}
    sds = {"slope_sd": slope_sd, "log_sd": log_sd, "exposure_sd": exposure_sd, "group_sd": group_sd}
    for name, value in (effects | sds | {"missed": missed}).items():
        require(isinstance(value, numbers.Real) and math.isfinite(value), name, "a finite number", value)
        require(name not in sds or value >= 0, name, "zero or positive", value)
    require(0 <= missed < 1, "missed", "from 0 up to 1", missed)
    require_count("people", people, 2)
    require_count("prompts", prompts, 3)
    generator, reach = generator_of(seed), np.array([[1, 0], [within, 1]])
    decay = _stable(reach, np.array([[exposure_inertia, feedback], [lagged, inertia]]), slope_sd, people, generator)
    scales, states = np.exp(generator.normal(0, log_sd, (people, 2))), [np.zeros((people, 2))]
    for _ in range(_SETTLING + prompts):
        states.append(np.einsum("pij,pj->pi", decay, states[-1]) + generator.normal(0, scales) @ reach.T)
    x, y = np.transpose(states[-prompts:], (2, 1, 0)).reshape(2, -1)
    person, prompt = np.divmod(np.arange(people * prompts), prompts)
    mean, own = generator.normal(0, [[exposure_sd], [group_sd]], (2, people))[:, person]
    columns = {
        "id": person + 1,
        "t": prompt + 1,
        "Y": (within + contextual) * mean + own + y,
        "X": mean + x,
        "Ug": mean,
    }
    data = pd.DataFrame(columns)[generator.random(len(person)) >= missed].reset_index(drop=True)
    truth = {"within": within, "contextual": contextual, "between": within + contextual, LAG_Y: inertia, LAG_X: lagged}
    data.attrs["truth"] = {key: float(value) for key, value in truth.items()}
    formula = f"Y ~ X + {LAG_Y} + {LAG_X}" + f" + (0 + {LAG_Y} + {LAG_X}|id)" * (slope_sd > 0)
    data.attrs["model"] = {"formula": formula, "exposure": "X", "group": "id"}
    return data


def _stable(reach: np.ndarray, lags: np.ndarray, sd: float, people: int, generator: np.random.Generator) -> np.ndarray:
    """Each person's transition matrix, among those under which the series settles."""
    decay = reach @ generator.normal(lags, sd, (2 * people, 2, 2))
    stable = decay[np.abs(np.linalg.eigvals(decay)).max(axis=1) < 1]
    if len(stable) < max(people, 0.95 * len(decay) - 2):
        raise ModelError("Under these lagged effects, many people's series would never settle. Choose smaller ones.")
    return np.asarray(stable[:people])
