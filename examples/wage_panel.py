"""The union wage premium of 545 men over 8 years. As Mundlak (1978) showed, group means recover fixed effects."""

from options import parse

import latentmundlak as lm

output, sampling, quick = parse(__doc__)
rungs = ["fixed", "mundlak"] if quick else ["naive", "fixed", "multilevel", "mundlak", "latent_response"]

formula = "wage ~ union + married + between(married, gr=nr) + exper + school"
comparison = lm.compare_estimators(formula, lm.load_data("wage_panel"), "union", "nr", rungs=rungs, **sampling)
print(comparison)
figure = comparison.plot(quantities=["within", "contextual", "school"], title="Union membership and log wage")
figure.savefig(output / "wage_panel.png", dpi=150)
