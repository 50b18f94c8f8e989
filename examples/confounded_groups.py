"""The confounded groups of Richard McElreath's Statistical Rethinking 2023, lecture 12."""

from options import parse

import latentmundlak as lm

output, sampling, quick = parse(__doc__)
rungs = ["mundlak", "latent"] if quick else ["naive", "fixed", "multilevel", "mundlak", "latent"]

data = lm.load_data("confounded_groups")
comparison = lm.compare_estimators("Y ~ X + Z", data, "X", "id", "bernoulli", rungs=rungs, **sampling)
print(comparison)
figure = comparison.plot({"within": 1, "contextual": 1, "Z": -0.5}, title="200 binary outcomes in 30 groups")
figure.savefig(output / "confounded_groups.png", dpi=150)
