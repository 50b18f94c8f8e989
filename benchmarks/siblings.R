# Fits one sibling model in brms. Prints the least bulk ESS and the seconds spent on draws after warm-up.
suppressMessages({ library(brms); library(cmdstanr); library(posterior) })
set_cmdstan_path(file.path(Sys.getenv("CONDA_PREFIX"), "bin", "cmdstan"))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[2])
formula <- switch(arguments[1],
  me = bf(Y ~ X + Z + me(Xbar, Xse, gr = id) + (1 | id)),
  mi = bf(Y ~ X + Z + mi(X2) + (1 | id)) + bf(X2 | mi(Xse) ~ (1 | id)) + set_rescor(FALSE)
)
# brm() itself needs rstan to read the draws, so its program and data go to cmdstanr directly.
model <- cmdstan_model(write_stan_file(stancode(formula, data, backend = "cmdstanr")), quiet = TRUE)
fit <- model$sample(unclass(standata(formula, data)), seed = 1, chains = 4, parallel_chains = 2, refresh = 0,
                    show_messages = FALSE, show_exceptions = FALSE, diagnostics = NULL)
scalars <- grep("^(b_|b$|bsp|sd_|sdme|meanme|sigma)", fit$metadata()$stan_variables, value = TRUE)
ess <- summarise_draws(fit$draws(scalars), ess_bulk)$ess_bulk
cat(min(ess), sum(fit$time()$chains$sampling) / 2, "\n")
