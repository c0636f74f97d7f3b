# Defines `gm`: the package gapmed_bayes, with arguments and results converted between R and Python.
#
# reticulate's own conversion loses information in both directions. It turns a logical NA into FALSE and an integer NA
# into -2147483648, drops time zones and units, and cannot read the text columns of pandas 3. So `$` is overridden, on
# this package's objects only.
gm <- local({
  conversion <- reticulate::import("gapmed_bayes.r.conversion", convert = FALSE)
  package <- reticulate::import("gapmed_bayes", convert = FALSE)
  pandas <- reticulate::import("pandas", convert = FALSE)
  builtins <- reticulate::import_builtins(convert = FALSE)

  signal_error <- function(...) {
    rlang::abort(paste0(...), class = "gapmed_error", call = NULL)
  }

  # `read_events` gets a data frame as a path, from which it also reads the labels and units of the columns.
  convert_argument <- function(value, directory, is_read_events) {
    if (inherits(value, "python.builtin.object") || is.null(value) || is.function(value)) {
      return(value)
    }
    if (is.data.frame(value)) {
      path <- tempfile(tmpdir = directory, fileext = ".rds")
      saveRDS(as.data.frame(value), path, compress = FALSE)
      return(if (is_read_events) path else conversion$read_frame(path))
    }
    if (inherits(value, "formula")) {
      if (length(value) != 2) {
        signal_error("A formula must have no left side, as in ~ trt + age; got ", deparse1(value), ".")
      }
      # R parses ** as ^, which the package's formulas refuse in I(). Quoted names and levels are skipped.
      return(gsub('(`[^`]*`|"[^"]*")(*SKIP)(*FAIL)|\\^', "**", deparse1(value[[2]]), perl = TRUE))
    }
    if (is.list(value)) {
      return(lapply(value, convert_argument, directory, is_read_events))
    }
    if (anyNA(value)) {
      signal_error(
        "An argument must not contain NA; got ", deparse1(value), '. Use NULL for none, or "" to filter on missing values.'
      )
    }
    if (is.factor(value)) {
      value <- stats::setNames(as.character(value), names(value))
    }
    if (is.character(value) && length(value) == 1 && startsWith(value, "~/")) {
      value <- path.expand(value)
    }
    # A named vector is a mapping, except that the names from `quantile` only label its values.
    is_mapping <- !is.null(names(value)) && !all(grepl("^[0-9.]+%$", names(value)))
    if (is_mapping) as.list(value) else as.vector(value)
  }

  decode_column <- function(column) {
    values <- as.vector(rep(NA, length(column$is_present)), column$mode)
    values[as.vector(column$is_present)] <- as.vector(unlist(column$values), column$mode)
    if (is.null(column$levels)) values else factor(values, column$levels)
  }

  convert_table <- function(table) {
    encoded <- reticulate::py_to_r(conversion$encode_table(table))
    columns <- lapply(encoded$columns, decode_column)
    names(columns) <- vapply(encoded$columns, function(column) column$name, "")
    frame <- list2DF(columns)
    attributes(frame) <- c(attributes(frame), lapply(encoded$attrs, unlist))
    frame
  }

  is_instance <- function(value, python_class) {
    reticulate::py_to_r(builtins$isinstance(value, python_class))
  }

  is_vector_array <- function(value) {
    inherits(value, "numpy.ndarray") && reticulate::py_to_r(reticulate::py_get_attr(value, "ndim")) == 1
  }

  convert_result <- function(value) {
    if (is_instance(value, pandas$DataFrame) || is_instance(value, pandas$Series)) {
      return(convert_table(value))
    }
    if (is_instance(value, builtins$int) || is_vector_array(value)) {
      return(convert_table(pandas$Series(value))[[1]])
    }
    if (is_instance(value, builtins$list) || is_instance(value, builtins$tuple)) {
      items <- lapply(reticulate::iterate(value, simplify = FALSE), convert_result)
      is_vector <- length(items) > 0 && all(vapply(items, is.atomic, TRUE)) && all(lengths(items) == 1)
      return(if (is_vector) unlist(items) else items)
    }
    if (reticulate::py_has_attr(value, "__call__")) {
      return(wrap_function(value))
    }
    converted <- reticulate::py_to_r(value)
    if (inherits(converted, "python.builtin.object")) wrap_object(value) else converted
  }

  wrap_object <- function(value) {
    figure_class <- if (inherits(value, "matplotlib.figure.Figure")) "gapmed_figure"
    class(value) <- unique(c(figure_class, "gapmed_object", class(value)))
    value
  }

  wrap_function <- function(python_function) {
    is_read_events <- reticulate::py_id(python_function) == reticulate::py_id(package$read_events)
    wrapper <- function(...) {
      directory <- tempfile("gapmed")
      dir.create(directory, mode = "0700")
      on.exit(unlink(directory, recursive = TRUE))
      arguments <- lapply(list(...), convert_argument, directory, is_read_events)
      is_named <- nzchar(rlang::names2(arguments))
      options <- reticulate::py_dict(as.list(names(arguments)[is_named]), unname(arguments[is_named]))
      outcome <- conversion$call_recording_conditions(python_function, unname(arguments[!is_named]), options)
      for (message in reticulate::py_to_r(outcome["warnings"])) {
        rlang::warn(message, class = "gapmed_warning")
      }
      if (!is.null(message <- reticulate::py_to_r(outcome["error"]))) {
        signal_error(message)
      }
      result <- convert_result(outcome["result"])
      if (is.null(result)) invisible(NULL) else result
    }
    structure(wrapper, python_function = python_function, class = "gapmed_function")
  }

  # A property can refit or warn too, so it is read as a function is called.
  .S3method("$", "gapmed_object", function(x, name) wrap_function(builtins$getattr)(x, name))
  .S3method("[[", "gapmed_object", function(x, key) wrap_function(reticulate::py_get_attr(x, "__getitem__"))(key))
  .S3method("summary", "gapmed_object", function(object, ...) object$summary(...))
  .S3method("as.data.frame", "gapmed_object", function(x, ...) x$summary())
  .S3method("plot", "gapmed_object", function(x, ...) print(x$plot(...)))
  .S3method("print", "gapmed_function", function(x, ...) {
    writeLines(format(reticulate::import("inspect")$getdoc(attr(x, "python_function"))))
    invisible(x)
  })
  .S3method("print", "gapmed_figure", function(x, ...) {
    path <- tempfile(fileext = ".png")
    on.exit(unlink(path))
    x$savefig(path, dpi = 200)
    grid::grid.newpage()
    grid::grid.raster(png::readPNG(path))
    invisible(x)
  })

  wrap_object(reticulate::import("gapmed_bayes", convert = FALSE))
})
