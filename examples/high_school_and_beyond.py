"""A pupil's own socio-economic status, and the school's. Schools are large, so the latent mean changes little."""

from options import parse

import latentmundlak as lm

output, sampling, quick = parse(__doc__)
rungs = ["mundlak", "latent"] if quick else ["naive", "fixed", "multilevel", "mundlak", "me", "latent"]

comparison = lm.compare_estimators(
    "mathach ~ ses + sector", lm.load_data("hsb82"), "ses", "school", rungs=rungs, **sampling
)
print(comparison)
comparison.plot(title="Mathematics achievement").savefig(output / "high_school_and_beyond.png", dpi=150)
