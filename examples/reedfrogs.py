"""Partial pooling of tadpole survival in 48 tanks, after McElreath's Statistical Rethinking 2023, lecture 12."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from options import parse
from scipy.special import expit

import latentmundlak as lm

output, sampling, quick = parse(__doc__)
data = lm.load_data("reedfrogs")


def fitted(predictors, sd, **more_priors):
    priors = {"Intercept": "normal(0, 1.5)", "1|tank_sigma": sd, **more_priors}
    model = lm.Model(f"surv | trials(density) ~ {predictors} + (1|tank)", data, family="binomial", priors=priors)
    return model, model.fit(**sampling)


fits = {
    "pooled": fitted("1", "exponential(1)"),
    "fixed sd": fitted("1", "constant(1)"),
    "predators": fitted("P", "exponential(1)", P="normal(0, 0.5)"),
}
scores = {
    name: {"LOO elpd": model.loo(idata, by="tank").elpd, "WAIC": model.waic(idata).waic}
    for name, (model, idata) in fits.items()
}
print(pd.DataFrame(scores).T.round(1))

figure, panels = plt.subplot_mosaic([["tanks", "tanks"], ["grid", "sd"]], figsize=(9, 6.5), layout="constrained")
sds = {name: fits[name][1]["posterior"]["1|tank_sigma"].to_numpy().ravel() for name in ("pooled", "predators")}

model, idata = fits["pooled"]
intercept = idata["posterior"]["Intercept"]
survival = expit(intercept + model.draws(idata, "1|tank", groups=data["tank"])).mean(["chain", "draw"])
observed, axes = data["surv"] / data["density"], panels["tanks"]
axes.vlines(data["tank"], observed, survival, color="0.7", zorder=1)
axes.scatter(data["tank"], observed, 18, "black", label="observed")
axes.scatter(data["tank"], survival, 22, "white", edgecolors="C0", label="partially pooled")
axes.axhline(float(expit(intercept).mean()), color="black", linestyle="--", linewidth=1, label="typical tank")
axes.set(xlabel="tank (10, 25 and 35 tadpoles)", ylabel="survival", title="Small tanks are shrunk most")

grid, axes = np.geomspace(0.3, 5, 3 if quick else 12), panels["grid"]
elpds = [model.loo(idata, by="tank").elpd for model, idata in (fitted("1", f"constant({sd})") for sd in grid)]
axes.plot(grid, elpds, "o-", color="black", markersize=4, label="fixed sd")
axes.axvspan(*np.quantile(sds["pooled"], [0.025, 0.975]), alpha=0.2, label="learned sd, 95%")
axes.set(xlabel="sd of tanks", ylabel="LOO elpd", title="The model learns the sd that predicts best")

for label, draws in zip(("without predators", "with predators"), sds.values(), strict=True):
    panels["sd"].hist(draws, 40, density=True, alpha=0.6, label=label)
panels["sd"].set(xlabel="sd of tanks", ylabel="posterior density", title="Predators explain much of it")

for axes in panels.values():
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(output / "reedfrogs.png", dpi=150)
