"""Samples a compiled target with nutpie."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import nutpie
import pyarrow
import xarray as xr
from nutpie.compile_pymc import CompiledPyMCModel

from latentmundlak.errors import ModelError
from latentmundlak.graph.plan import Plan
from latentmundlak.memory import require_memory
from latentmundlak.sampling import kernels
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.settings import Settings
from latentmundlak.sampling.start import prepared_target
from latentmundlak.sampling.target import Target

# Unless the user sets target_accept, a run with divergences is repeated at the next of these.
TARGET_ACCEPTS = (0.85, 0.95, 0.99)
# Warm-up draws when the start is already close to the posterior, and otherwise.
SHORT_WARMUP, WARMUP = 300, 1000

# nutpie's statistics, under PyMC's names too where these differ.
_STATISTICS = {
    "diverging": (),
    "energy": (),
    "energy_error": (),
    "n_steps": (),
    "step_size": (),
    "step_size_bar": (),
    "depth": ("tree_depth",),
    "logp": ("lp",),
    "maxdepth_reached": ("reached_max_treedepth",),
    "mean_tree_accept": ("acceptance_rate",),
}


def sample(plan: Plan, settings: Settings) -> RawDraws:
    target, sites = prepared_target(plan.table, plan.density, uses_sites=plan.collapse)
    if target.size == 0:
        raise ModelError("Every parameter is constant, so there is nothing to sample.")
    is_standard = set(target.program.normals) <= target.density.standardised
    tune = settings.tune if settings.tune is not None else SHORT_WARMUP if is_standard else WARMUP
    size = 3 * 8 * settings.chains * (tune + settings.draws) * target.stored
    require_memory(size, f"The draws of {target.size:,} unknowns", "Ask for fewer draws or chains.")
    started = time.perf_counter()
    for accept in [settings.nuts["target_accept"]] if "target_accept" in settings.nuts else TARGET_ACCEPTS:
        draws, statistics = _run(target, settings, tune, is_standard, {**settings.nuts, "target_accept": accept})
        if not statistics["diverging"][:, tune:].any():
            break
    attrs = {
        "inference_library": "nutpie",
        "inference_library_version": nutpie.__version__,
        "sampling_time": time.perf_counter() - started,
        "tuning_steps": tune,
        "target_accept": accept,
    }

    def part(draws_of_chain: slice) -> RawDraws:
        kept = {name: (("chain", "draw"), values[:, draws_of_chain]) for name, values in statistics.items()}
        coords = {"chain": np.arange(settings.chains), "draw": np.arange(len(draws[0][draws_of_chain]))}
        vector, normals = _unpacked(target, [chain[draws_of_chain] for chain in draws])
        groups = {"sample_stats": xr.Dataset(kept, coords, attrs)}
        return RawDraws(settings.chains, vector, target.density, normals, sites, groups=groups, attrs=attrs)

    result = part(slice(tune, None))
    result.warmup = part(slice(tune)) if settings.keeps_warmup else None
    return result


def _run(
    target: Target, settings: Settings, tune: int, is_standard: bool, options: Mapping[str, Any]
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    def start(seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        normals = generator.standard_normal(target.normal_count) * (1 if is_standard else 0.1)
        return np.concatenate([generator.uniform(-2, 2, target.free), normals])

    model = CompiledPyMCModel(
        dims={}, compiled_logp_func=kernels.log_density(), compiled_expand_func=kernels.store_draw(), initial_point_func=start,
        shared_data={}, shared_var_keys={}, user_data=target.table, n_expanded=target.stored,
        shape_info=(["draw_values"], [slice(target.stored)], [(target.stored,)]), logp_func=target, expand_func=None,
        _n_dim=target.size, _shapes={"draw_values": (target.stored,)}, _coords={},
    )  # fmt: skip
    trace = nutpie.sample(
        model, draws=settings.draws, tune=tune, chains=settings.chains, cores=settings.cores, seed=settings.seed,
        progress_bar=settings.progressbar, return_raw_trace=True, **options,
    )  # fmt: skip
    chains, statistics = trace.get_arrow_trace()
    if len(chains) < settings.chains or any(chain.num_rows < tune + settings.draws for chain in chains):
        raise KeyboardInterrupt  # nutpie swallows it and returns what it has
    draws = [
        pyarrow.array(chain.column("draw_values")).flatten().to_numpy().reshape(-1, target.stored) for chain in chains
    ]
    found = {name: np.array([chain.column(name).to_numpy() for chain in statistics]) for name in _STATISTICS}
    return draws, found | {alias: found[name] for name, aliases in _STATISTICS.items() for alias in aliases}


def _unpacked(target: Target, chains: list[np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    count = len(target.layout.fixed)
    vector = np.concatenate([chain[:, :count] for chain in chains]).T.copy()
    values = (
        np.concatenate([chain[:, count:].view(np.float32).T for chain in chains], axis=1)
        if target.normal_count
        else vector[:0]
    )
    spans = {normal.payload.name: places[places >= 0] - count for normal, places in target.program.normals.items()}
    return vector, {name: values[span[0] : span[-1] + 1] for name, span in spans.items()}
