"""The latent Mundlak model on real and on simulated data. The model is that of Lüdtke et al. (2008)."""

from options import parse

import latentmundlak as lm

output, sampling, _ = parse(__doc__)

for title, name, formula in (
    (
        "High School and Beyond: 7,185 pupils in 160 schools",
        "hsb82",
        "mathach ~ ses + latent(ses, gr=school) + (1|school)",
    ),
    (
        "Simulated siblings: the true within effect is 1, the contextual 3",
        "siblings_gaussian",
        "Y ~ X + Z + latent(X, gr=id) + (1|id)",
    ),
):
    print(f"\n{title}\n{formula}", flush=True)
    model = lm.Model(formula, lm.load_data(name))
    effects = model.effects(model.fit(**sampling))
    print(effects.round(2).to_string())
    effects.to_csv(output / f"demo_{name}.csv")
