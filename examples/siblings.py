"""Three sibling simulations, after Ruben Arslan's post on latent group means, with every estimator.

The contextual effect is 3 per unit of the confound and 2.4 per sd. A binary exposure has extra noise inside its
logit, so there it is about 3.6 per logit, and about 16 per unit of a family's true proportion.
"""

from options import parse

import latentmundlak as lm

output, sampling, quick = parse(__doc__)
rungs = ["naive", "fixed", "multilevel", "mundlak", "centred", "me", "mi", "latent", "latent_per_sd"]

for name, title, family, exposure_family in (
    ("siblings_gaussian", "Siblings: Gaussian outcome", "gaussian", "gaussian"),
    ("siblings_bernoulli", "Siblings: binary outcome", "bernoulli", "gaussian"),
    ("siblings_binary_exposure", "Siblings: binary exposure", "gaussian", "bernoulli"),
):
    chosen = ["mundlak", "latent"] if quick else rungs
    comparison = lm.compare_estimators("Y ~ X + Z", lm.load_data(name), "X", "id", family, rungs=chosen, **sampling)
    truth = lm.simulate.siblings(exposure_family=exposure_family).attrs["truth"]
    comparison.plot(truth, title=title).savefig(output / f"{name}.png", dpi=150)
    print(f"\n{title}\n{comparison}", flush=True)
