# Writes lavaan.csv: two-level maximum likelihood fits of two_means.csv and mediation.csv. Run it in this folder.
library(lavaan)

models <- list(
  two_means = "
    level: 1
      y ~ xw * x + ww * w
    level: 2
      y ~ xb * x + wb * w
    within.x := xw
    within.w := ww
    between.x := xb
    contextual.x := xb - xw
    contextual.w := wb - ww",
  mediation = "
    level: 1
      y ~ x + bw * m
      m ~ aw * x
    level: 2
      y ~ x + bb * m
      m ~ ab * x
    within.m := bw
    between.m := bb
    indirect_within.x := aw * bw
    indirect_between.x := ab * bb
    indirect_contextual.x := ab * bb - aw * bw"
)

rows <- lapply(names(models), function(name) {
  fit <- sem(models[[name]], read.csv(paste0(name, ".csv")), cluster = "g", fixed.x = FALSE)
  defined <- subset(parameterEstimates(fit), op == ":=")
  parts <- do.call(rbind, strsplit(defined$lhs, ".", fixed = TRUE))
  data.frame(scenario = name, effect = parts[, 1], variable = parts[, 2], estimate = signif(defined$est, 5),
             se = signif(defined$se, 5), source = paste("lavaan", packageVersion("lavaan")))
})
write.csv(do.call(rbind, rows), "lavaan.csv", row.names = FALSE)
