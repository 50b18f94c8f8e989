"""Samples a compiled target with nutpie."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import nutpie
import pyarrow
from arviz_stats.base import array_stats
from nutpie.compile_pymc import CompiledPyMCModel

from latentmundlak.errors import ModelError, listing
from latentmundlak.expression.evaluator.machine import machine
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.sampling.draws import RawDraws, require_memory_for_draws
from latentmundlak.sampling.settings import Settings, nutpie_refusals
from latentmundlak.sampling.target import Target

# Unless the user sets target_accept, a run with divergences is repeated at the next of these.
TARGET_ACCEPTS = (0.85, 0.95, 0.99)
# Warm-up draws when the start is already close to the posterior, and otherwise.
SHORT_WARMUP, WARMUP = 200, 1000
# Unless the user sets tune, a run with fewer effective draws per draw than this is repeated, longer and thinned.
LEAST_EFFICIENCY, MOST_THINNING = 0.125, 8
# A run is repeated only if its gradients would read fewer numbers than this, which takes about a minute.
MOST_REPEATED_WORK = 1e11
MANY_NORMALS = 10_000

_log = logging.getLogger("latentmundlak")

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


@dataclass(frozen=True)
class _Run:
    tune: int
    target_accept: float
    thinning: int = 1


def check(settings: Settings) -> None:
    if stored := [key for key, value in settings.nuts.items() if str(key).startswith("store_") and value]:
        raise ModelError(
            f"nuts= asks for {listing(stored)}, which would be in the sampler's own coordinates and not the model's. "
            "Leave it out: sample_stats['diverging'] marks the divergent draws."
        )


def sample(table: ParameterTable, target: Target, settings: Settings, lattice: int = 0) -> RawDraws:
    is_close = target.is_standard and not target.layout.holds.any()
    tune = settings.tune if settings.tune is not None else SHORT_WARMUP if is_close else WARMUP
    require_memory_for_draws(settings.chains * (tune + settings.draws) * target.program.stored, target.size)
    run = _Run(tune, settings.nuts.get("target_accept", TARGET_ACCEPTS[0]))
    draws, statistics = _run(target, settings, run)
    while (better := _improved(run, target, settings, draws, statistics)) != run:
        _log.info("Sampling again with %s.", better)
        run = better
        draws, statistics = _run(target, settings, run)
    attrs = {
        "sampler": "NUTS",
        "inference_library": "nutpie",
        "inference_library_version": nutpie.__version__,
        "tuning_steps": run.tune,
        "target_accept": run.target_accept,
        "thinning": run.thinning,
    }

    def part(span: slice) -> RawDraws:
        kept = {name: values[:, span] for name, values in statistics.items()}
        return target.raw_draws(table, *_unpacked(target, [chain[span] for chain in draws]), kept, attrs, lattice)

    result = part(slice(run.tune, None))
    result.warmup = part(slice(run.tune)) if settings.keeps_warmup else None
    return result


def _improved(
    run: _Run, target: Target, settings: Settings, draws: list[np.ndarray], statistics: dict[str, np.ndarray]
) -> _Run:
    """The settings that should cure what went wrong in a run, within those that the user left open."""
    better, is_divergent = run, statistics["diverging"][:, run.tune :].any()
    if is_divergent and "target_accept" not in settings.nuts and run.target_accept < TARGET_ACCEPTS[-1]:
        tune = run.tune if settings.tune is not None else WARMUP
        better = replace(run, tune=tune, target_accept=min(a for a in TARGET_ACCEPTS if a > run.target_accept))
    elif settings.tune is None and run.thinning == 1 and target.free and settings.draws >= 100:
        parameters = np.stack([chain[run.tune :, target.positions].T for chain in draws], axis=1)
        efficiency = np.nanmin(array_stats.ess(parameters), initial=np.inf) / parameters[0].size
        if efficiency < LEAST_EFFICIENCY:
            thinning = min(math.ceil(1.5 * LEAST_EFFICIENCY / efficiency), MOST_THINNING)
            better = replace(run, tune=WARMUP, thinning=thinning)
    gradients = statistics["n_steps"].mean() * settings.chains * (better.tune + settings.draws * better.thinning)
    return better if gradients * target.program.work < MOST_REPEATED_WORK else run


def _run(target: Target, settings: Settings, run: _Run) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Each chain's stored draws and the sampler's statistics, warm-up included."""

    def start(seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        normals = generator.standard_normal(target.normal_count) * (1 if target.is_standard else 0.1)
        return np.concatenate([generator.uniform(-2, 2, target.free), normals])

    program, shape = target.program, (target.program.stored,)
    model = CompiledPyMCModel(
        compiled_logp_func=machine().log_density, compiled_expand_func=machine().store_draw, initial_point_func=start,
        user_data=program.table, _n_dim=target.size, n_expanded=program.stored, _shapes={"draw_values": shape},
        shape_info=(["draw_values"], [slice(program.stored)], [shape]),
        logp_func=target, expand_func=None, shared_data={}, shared_var_keys={}, dims={}, _coords={},
    )  # fmt: skip
    options = {**settings.nuts, "target_accept": run.target_accept}
    if target.is_standard and target.normal_count > MANY_NORMALS:
        # NUTS would double past the U-turn of the standard normals, at twice the cost and for little gain.
        options.setdefault("maxdepth", math.ceil(math.log2(1.8 * target.size**0.25)))
    length = run.tune + settings.draws * run.thinning
    with nutpie_refusals(settings):
        trace = nutpie.sample(
            model, draws=length - run.tune, tune=run.tune, chains=settings.chains, cores=settings.parallel_chains,
            seed=settings.seed, progress_bar=settings.progressbar, return_raw_trace=True, **options,
        )  # fmt: skip
    chains, statistics = trace.get_arrow_trace()
    if len(chains) < settings.chains or any(chain.num_rows < length for chain in chains):
        raise KeyboardInterrupt  # nutpie swallows it and returns what it has
    starts = np.r_[: run.tune, run.tune : length : run.thinning]
    kept = slice(None) if run.thinning == 1 else starts
    columns = (pyarrow.array(chain.column("draw_values")).flatten().to_numpy() for chain in chains)
    found = {name: np.array([chain.column(name).to_numpy() for chain in statistics]) for name in _STATISTICS}
    # A divergence between two kept draws still counts.
    diverging = np.logical_or.reduceat(found["diverging"], starts, axis=1)
    found = {name: values[:, kept] for name, values in found.items()} | {"diverging": diverging}
    found |= {alias: found[name] for name, aliases in _STATISTICS.items() for alias in aliases}
    return [column.reshape(length, *shape)[kept] for column in columns], found


def _unpacked(target: Target, chains: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    count = len(target.layout.fixed)
    vector = np.concatenate([chain[:, :count] for chain in chains]).T.copy()
    values = (
        np.concatenate([chain[:, count:].view(np.float32).T for chain in chains], axis=1)
        if target.normal_count
        else vector[:0]
    )
    return vector, values
