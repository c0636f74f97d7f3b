# Assertions on the conversion of arguments and results. test_interface.py defines `gm` first.
get_error <- function(expression) tryCatch({ expression; "" }, error = conditionMessage)

# Each type of column keeps its missing values, and a factor keeps the order of its levels.
subjects <- data.frame(
  id = c("007", "7b", "c"),
  entry = as.Date(c("2020-01-01", "2020-01-11", "2020-02-01")),
  relapse = as.Date(c("2020-01-04", NA, "2020-02-03")),
  exit = as.Date(c("2020-01-31", "2020-01-21", "2020-02-06")),
  died = c(TRUE, FALSE, FALSE),
  arm = factor(c("usual care", NA, "drug"), c("usual care", "drug")),
  smoker = c(TRUE, NA, FALSE),
  stage = c(1L, NA, 3L),
  country = c("NA", NA, "FR"),
  weight = c(70.5, NA, 81)
)
attr(subjects$weight, "label") <- "weight in kg"
events <- gm$read_events(
  subjects, id = "id", entry = "entry", exit = "exit", recurrent = "relapse", terminal = "died", time_unit = "days"
)
columns <- c("id", "arm", "smoker", "stage", "country", "weight")
stopifnot(
  isTRUE(all.equal(events$covariates[columns], subjects[columns], check.attributes = FALSE)),
  identical(events$covariates$arm, subjects$arm),
  identical(events$ids, subjects$id),
  identical(events$to_frame()$stop, c(3, 30, 10, 2, 5)),
  identical(events$n_subjects, 3),
  any(grepl("weight (weight in kg)", capture.output(events), fixed = TRUE)),
  !length(list.files(tempdir(), "rds$", recursive = TRUE))
)

# Formulas, NULL, empty and length-one vectors, and named vectors.
stopifnot(
  identical(gm$Recurrent(~ trt + (1 | site))$formula, "trt + (1 | site)"),
  identical(gm$Recurrent(~ I(age^2) + `kg/m^2`)$formula, "I(age**2) + `kg/m^2`"),
  is.null(gm$Terminal("trt", mediator = NULL)$mediator),
  identical(gm$Recurrent("trt", trend_knots = 2)$trend_knots, 2),
  identical(gm$Recurrent("trt", trend_knots = numeric(0))$trend_knots, list()),
  identical(gm$Recurrent("trt", trend_knots = quantile(1:5, c(0.25, 0.5)))$trend_knots, c(2, 3)),
  identical(gm$JointModel("trt", markers = c(cd4 = "age"))$markers$cd4$formula, "age"),
  grepl("3L and list(3)", get_error(gm$Recurrent("trt", cuts = 3)), fixed = TRUE),
  tryCatch(gm$JointModel("trt", frailty = "t"), gapmed_error = function(error) TRUE),
  grepl(path.expand("~/absent.nc"), get_error(gm$load_fit("~/absent.nc")), fixed = TRUE),
  grepl("no left side", get_error(gm$JointModel(y ~ trt))),
  grepl("must not contain NA", get_error(gm$JointModel("trt", time_varying = NA)))
)

# Doubles stand for integers. A failed check is an R warning each time that it is issued.
setting <- gm$paper_setting("I")
trial <- setting$simulate(100, seed = 1)
fit <- setting$model$fit(trial, method = "laplace", chains = 1, draws = 40, seed = 1, progress = FALSE)
effects <- fit$effects("z", 0, 1, times = 1, population = data.frame(z = 0, x = 0.5), progress = FALSE)
messages <- character()
for (attempt in 1:2) {
  withCallingHandlers(
    setting$model$fit(trial, chains = 2, draws = 20, seed = 1, progress = FALSE),
    gapmed_warning = function(warning) {
      messages <<- c(messages, conditionMessage(warning))
      invokeRestart("muffleWarning")
    }
  )
}
stopifnot(
  length(messages) == 2,
  grepl("Failed check, sampling", messages),
  identical(fit$checks[["sampling"]]$name, "sampling"),
  "mediator_coef[count]" %in% summary(fit)$parameter,
  grepl("z = 1 against 0", attr(effects$summary(), "description")),
  identical(names(effects$draws$NIE$to_dataframe()), c("chain", "draw", "time", "NIE")),
  nrow(fit$idata$posterior$loading$to_dataframe()) == 40,
  "2 pieces" %in% effects$sensitivity("cuts", values = 2, progress = FALSE)$summary()$cuts,
  nrow(gm$compare(list(first = fit, second = fit), folds = 2, progress = FALSE)) == 2
)

stopifnot(
  identical(as.data.frame(effects), effects$summary()),
  tryCatch(gm$read_events(data.frame(id = 1), id = "id"), gapmed_error = function(error) TRUE),
  tryCatch(gm$JointModel(y ~ x), gapmed_error = function(error) TRUE)
)

png("figure.png")
plot(trial)
invisible(dev.off())
stopifnot(length(unique(c(png::readPNG("figure.png")))) > 10)
