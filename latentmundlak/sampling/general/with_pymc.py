"""Fits through PyMC: for its other inference methods, and for priors and terms that only it can express."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from arviz_base import from_dict

from latentmundlak.compat.adapter import THROUGH_NUMPY
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import Given
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.general.pymc_model import ModelTranslator, entry_names
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.settings import Settings, nutpie_refusals


def _require_folder() -> None:
    try:
        pytensor.config.compiledir  # noqa: B018 (the first look at it makes the folder)
    except ValueError as error:
        raise ModelError(
            f"This fit goes through PyMC, which needs a folder for compiled code. {error} "
            "Set PYTENSOR_FLAGS=base_compiledir=/some/folder before starting Python."
        ) from None


def variational(model: pm.Model, settings: Settings) -> Any:
    _require_folder()
    return pm.fit(model=model, random_seed=settings.seed % 2**31, progressbar=settings.progressbar, **settings.for_pymc)


def sample(plan: Plan, model: pm.Model, translate: ModelTranslator, settings: Settings) -> RawDraws:
    _require_folder()
    outputs = {
        name for name, output in plan.outputs.items() if any(not isinstance(n, Given) for n in output.nodes.values())
    }
    outcome = plan.table.design.outcome
    skipped = {name for name in outputs if not plan.outputs[name].is_offset}
    skipped |= {plan.table.naming.of(name) for name in outcome.family_parameters if name in outcome.predictors}
    names = [variable.name for variable in (*model.free_RVs, *model.deterministics) if variable.name not in skipped]
    dims, coords = dict(model.named_vars_to_dims), dict(model.coords)
    if settings.method == "laplace":
        idata = _laplace(model, names, settings)
    else:
        with _plain_dims(model, names) if settings.method == "nutpie" else nullcontext(), nutpie_refusals(settings):
            idata = _nuts(model, names, settings)
        _require_whole(idata, [variable.name for variable in model.free_RVs if variable.name in names], settings)
    groups = {
        name: idata[name].to_dataset() for name in idata.children if name not in ("observed_data", "constant_data")
    }

    def raw(prefix: str) -> RawDraws:
        posterior = groups.pop(f"{prefix}posterior")
        variables = {
            name: xr.DataArray(
                posterior[name].to_numpy(), dims=("chain", "draw", *dims[name]),
                coords={dim: np.array(coords[dim]) for dim in dims[name] if coords[dim] is not None},
            ) if dims.get(name) else posterior[name].drop_vars(["chain", "draw"])
            for name in names
        }  # fmt: skip
        own = {"sample_stats": groups.pop(f"{prefix}sample_stats")} if f"{prefix}sample_stats" in groups else {}
        return _raw_draws(plan, translate, variables, posterior, own)

    warmup = raw("warmup_") if "warmup_posterior" in groups and groups["warmup_posterior"].sizes.get("draw") else None
    result = raw("")
    result.warmup = warmup
    return result


def _require_whole(idata: xr.DataTree, names: list[str], settings: Settings) -> None:
    """A run that a callback has interrupted is short, or padded with NaN."""
    posterior = idata["posterior"]
    is_padded = any(posterior[name][:, -1].isnull().any() for name in names)
    if is_padded or posterior.sizes["chain"] < settings.chains or posterior.sizes["draw"] < settings.draws:
        raise KeyboardInterrupt


@contextmanager
def _plain_dims(model: pm.Model, names: list[str]) -> Iterator[None]:
    """nutpie cannot read a comma in a dim's name, and names any missing dim after its variable."""
    original = dict(model.named_vars_to_dims)
    lengths: dict[str, int] = {}
    try:
        for index, name in enumerate(names):
            dims = original.get(name)
            shape = pt.stack([model.dim_lengths[dim] for dim in dims]) if dims and all(dims) else model[name].shape
            own = {f"__axis_{index}_{axis}": int(size) for axis, size in enumerate(shape.eval(mode=THROUGH_NUMPY))}
            lengths |= own
            model.add_coords({dim: range(size) for dim, size in own.items()})
            model.named_vars_to_dims[name] = tuple(own)
        yield
    finally:
        model.named_vars_to_dims.clear()
        model.named_vars_to_dims.update(original)
        for dim in lengths:
            del model.coords[dim], model.dim_lengths[dim]


def _nuts(model: pm.Model, names: list[str], settings: Settings) -> xr.DataTree:
    options = {"compute_convergence_checks": False, **settings.for_pymc}
    nuts = settings.nuts if "step" in options else {"target_accept": 0.9, **settings.nuts}
    method = "pymc" if "step" in options or model.discrete_value_vars else settings.method
    # BlackJAX's parallel chains need a device each, which JAX lacks if it was used before. The others have no bar.
    nuts = {"chain_method": "vectorized", **nuts} if method == "blackjax" else nuts
    progressbar = settings.progressbar and method != "blackjax"
    return pm.sample(
        draws=settings.draws, tune=1000 if settings.tune is None else settings.tune, chains=settings.chains,
        cores=settings.parallel_chains, random_seed=settings.seed % 2**31, progressbar=progressbar,
        model=model, discard_tuned_samples=not settings.keeps_warmup, var_names=names, nuts_sampler=method,
        **({"nuts": nuts} if nuts else {}), **options,
    )  # fmt: skip


def _laplace(model: pm.Model, names: list[str], settings: Settings) -> xr.DataTree:
    """Draws from the normal approximation at the mode, on the unbounded scale."""
    mode = pm.find_MAP(model=model, progressbar=settings.progressbar, seed=settings.seed % 2**31)
    point = {value.name: mode[value.name] for value in model.value_vars}
    hessian = -model.compile_d2logp(jacobian=False)(point)
    if np.linalg.matrix_rank(hessian) < len(hessian):
        raise np.linalg.LinAlgError("Singular matrix. Use pymc or vi method")
    centre = np.concatenate([np.ravel(value) for value in point.values()])
    draws = np.random.default_rng(settings.seed).multivariate_normal(centre, np.linalg.inv(hessian), settings.draws)
    pieces = np.split(draws, np.cumsum([np.size(value) for value in point.values()])[:-1], axis=1)
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    evaluate = model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore", point_fn=False)
    values = [
        evaluate(*(piece[i].reshape(np.shape(v)) for piece, v in zip(pieces, point.values(), strict=True)))
        for i in range(len(draws))
    ]
    return from_dict({"posterior": {name: np.array([row[i] for row in values])[None] for i, name in enumerate(names)}})


def _raw_draws(
    plan: Plan,
    translate: ModelTranslator,
    variables: dict[str, xr.DataArray],
    posterior: xr.Dataset,
    groups: dict[str, xr.Dataset],
) -> RawDraws:
    chains, total = posterior.sizes["chain"], posterior.sizes["chain"] * posterior.sizes["draw"]

    def flat(array: xr.DataArray) -> np.ndarray:
        return np.moveaxis(array.to_numpy().reshape(total, *array.shape[2:]), 0, -1)

    vector = np.empty((plan.table.size, total))
    for parameter in plan.table.parameters:
        found = variables.pop(parameter.name, None)
        constant = (
            None if found is not None else np.broadcast_to(parameter.prior.args["value"], parameter.shape)[..., None]
        )
        vector[parameter.positions] = constant if found is None else flat(found)
    normals = {node.name: flat(variables.pop(name)) for node, name in translate.normals.items()}
    offsets = {
        record.name: flat(variables.pop(f"{record.name}_offset"))
        for record in dict.fromkeys(r for r, _ in translate.offsets.values())
    }
    normals |= {
        node.name: np.moveaxis(offsets[record.name], 0, -2)[index]
        for node, (record, index) in translate.offsets.items()
    }
    hidden = {name for parameter in plan.table.parameters for name in entry_names(parameter.name, parameter.prior)}
    variables = {name: array for name, array in variables.items() if name not in hidden}
    return RawDraws(chains, vector, plan.density, normals, variables, groups, dict(posterior.attrs))
