# Writes panel.csv, and cross_lags.csv: lavaan's random-intercept cross-lagged model of it. Run it in this folder.
library(lavaan)

set.seed(1)
people <- 400
waves <- 4
correlated <- function(covariance) matrix(rnorm(2 * people), people) %*% chol(matrix(covariance, 2))
means <- correlated(c(0.8, 0.3, 0.3, 0.6))
state <- correlated(c(2, -0.4, -0.4, 0.6))  # far from the stationary covariance
panel <- NULL
for (t in 1:waves) {
  values <- round(means + state + rep(c(sin(t), t^2 / 8), each = people), 3)
  panel <- rbind(panel, data.frame(g = 1:people, t = t, x = values[, 1], y = values[, 2]))
  state <- state %*% matrix(c(0.4, 0.1, 0.25, 0.3), 2) + correlated(c(1, 0.3, 0.3, 1))
}
panel$x[runif(nrow(panel)) < 0.08] <- NA
panel$y[runif(nrow(panel)) < 0.05] <- NA
panel <- panel[runif(nrow(panel)) < 0.9 & !(is.na(panel$x) & is.na(panel$y)), ]
write.csv(panel, "panel.csv", row.names = FALSE)

each <- function(text, times) sapply(times, function(t) gsub("#", t, gsub("@", t - 1, text)))
model <- c(
  each("mx =~ 1*x#; my =~ 1*y#; dx# =~ 1*x#; dy# =~ 1*y#; x# ~ mean_x#*1; y# ~ mean_y#*1", 1:waves),
  each("dx# ~ xx*dx@ + xy*dy@; dy# ~ yx*dx@ + yy*dy@", 2:waves),
  each("dx# ~~ noise_x*dx# + noise_xy*dy#; dy# ~~ noise_y*dy#", 2:waves),
  "dx1 ~~ first_x*dx1 + first_xy*dy1; dy1 ~~ first_y*dy1",
  "mx ~~ between_x*mx + between_xy*my; my ~~ between_y*my"
)
fit <- lavaan(model, reshape(panel, direction = "wide", idvar = "g", timevar = "t", sep = ""), missing = "ml")
found <- subset(parameterEstimates(fit), label != "" & !duplicated(label), c(label, est, se))
found <- rbind(found, data.frame(label = "log_likelihood", est = as.numeric(logLik(fit)), se = NA))
write.csv(found, "cross_lags.csv", row.names = FALSE)
