# Writes standardized.csv: lavaan's std.all and R² in two-level fits. Run it in this folder.
library(lavaan)

bundled <- function(name) read.csv(file.path("../../latentmundlak/data", paste0(name, ".csv")))
schools <- transform(bundled("hsb82"), catholic = as.numeric(sector == "Catholic"), mean_ses = ave(ses, school))
schools$own_ses <- schools$ses - schools$mean_ses

cases <- list(
  hsb82 = list(schools, "school", "mathach", "
    level: 1
      mathach ~ within * ses
    level: 2
      mathach ~ between * ses"),
  hsb82_sector = list(schools, "school", "mathach", "
    level: 1
      mathach ~ within * ses
    level: 2
      mathach ~ between * ses + catholic
      ses ~~ catholic"),
  hsb82_observed = list(schools, "school", "mathach", "
    level: 1
      mathach ~ within * own_ses
    level: 2
      mathach ~ between * mean_ses"),
  siblings_gaussian = list(bundled("siblings_gaussian"), "id", "Y", "
    level: 1
      Y ~ within * X
    level: 2
      Y ~ between * X"),
  mediation = list(read.csv("mediation.csv"), "g", "y", "
    level: 1
      y ~ within * x + bw * m
      m ~ aw * x
    level: 2
      y ~ between * x + bb * m
      m ~ ab * x
    indirect_within := aw * bw
    indirect_between := ab * bb")
)

rows <- lapply(names(cases), function(name) {
  case <- cases[[name]]
  fit <- sem(case[[4]], case[[1]], cluster = case[[2]], fixed.x = FALSE)
  all <- standardizedSolution(fit, type = "std.all")
  effects <- subset(all, grepl("within|between", label))
  residuals <- subset(all, op == "~~" & lhs == case[[3]] & rhs == case[[3]])
  data.frame(case = name, quantity = c(effects$label, "r2_within", "r2_between"),
             estimate = signif(c(effects$est.std, 1 - residuals$est.std), 5),
             se = signif(c(effects$se, residuals$se), 5), source = paste("lavaan", packageVersion("lavaan")))
})
write.csv(do.call(rbind, rows), "standardized.csv", row.names = FALSE)
