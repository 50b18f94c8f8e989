# Rebuilds diabetic.csv, heart.csv and survival.csv.
library(survival)

write.csv(diabetic[, c("id", "age", "trt", "risk", "time", "status")], "diabetic.csv", row.names = FALSE)
write.csv(heart[, c("id", "start", "stop", "event", "age", "year", "surgery", "transplant")], "heart.csv",
          row.names = FALSE)
heart <- read.csv("heart.csv")
heart$set <- heart$id %/% 8
fits <- list(
  diabetic = coxph(Surv(time, status) ~ trt + risk + age, diabetic),
  heart = coxph(Surv(start, stop, event) ~ age + year + surgery + transplant, heart),
  frailty = coxph(Surv(time, status) ~ trt + risk + age + frailty(id, "gaussian"), diabetic),
  stratified = coxph(Surv(time, status) ~ trt + risk + strata(id), diabetic),
  stratified_entry = coxph(Surv(start, stop, event) ~ transplant + age + strata(set), heart),
  clogit = clogit(status ~ trt + risk + strata(id), diabetic)
)
rows <- lapply(names(fits), function(case) {
  fit <- fits[[case]]
  data.frame(case, term = names(coef(fit)), estimate = coef(fit), se = sqrt(diag(vcov(fit))))
})
curve <- summary(survfit(fits$diabetic, data.frame(trt = 1, risk = 9, age = 20)), times = c(6, 12, 24, 48, 60))
rows$curve <- data.frame(case = "curve", term = curve$time, estimate = curve$surv, se = curve$std.err)
table <- do.call(rbind, rows)
table[3:4] <- signif(table[3:4], 6)
write.csv(table, "survival.csv", row.names = FALSE)
