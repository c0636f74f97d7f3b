"""`gapmed run`: fitting an analysis file and writing its results."""

import warnings
from concurrent.futures import BrokenExecutor, Executor
from contextlib import nullcontext
from typing import Any

from gapmed_bayes import Effects, Events, FitWarning, ModelError, Sensitivity
from gapmed_bayes.api.analysis import Analysis, SensitivityOptions, encode_fit
from gapmed_bayes.api.printing import format_plain_text, render_csv
from gapmed_bayes.cli.output_directory import OutputDirectory
from gapmed_bayes.core.jit import get_thread_count
from gapmed_bayes.core.parallel import open_process_pool

# A conflict with one of these files raises an error before the fit. Other files are validated when written.
_ALWAYS_WRITTEN = (
    *(f"{name}.csv" for name in ("effects", "effects_zero_loading", "curves", "arms", "parameters", "checks")),
    *(f"{name}.pdf" for name in ("effects", "survival", "diagram", "baselines")),
    *("effects.png", "fit.nc", "report.html", "report.docx"),
)
# With more subjects, a refit uses every core through threads, and each process's copy of the data would be large.
_MAX_SUBJECTS_FOR_PROCESSES = 20_000


def run_analysis(
    analysis: Analysis, datasets: list[Events], requests: list[dict[str, Any]], directory: OutputDirectory
) -> None:
    """Fit, check and report `analysis`. The main results are on disk before any sensitivity analysis starts."""
    sensitivity_names = [f"sensitivity_{assumption}.csv" for assumption in analysis.sensitivity.requested]
    marker_names = [] if datasets[0].measurements.empty else ["markers.csv", "markers.pdf"]
    options = analysis.report
    supplement_names = ["supplement.html", "supplement.docx", "supplement_checks.pdf"] if options.supplement else []
    imputation_names = ["effects_complete_cases.csv"] if analysis.fit.missing == "impute" else []
    directory.validate_names(
        [*_ALWAYS_WRITTEN, *imputation_names, *sensitivity_names, *marker_names, *supplement_names]
    )
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # they are printed with the checks
        print(datasets[0], end="\n\n", flush=True)
        fit = analysis.build_model(datasets[0]).fit(datasets, **dict(analysis.fit_options))
        saved_fit = {"fit.nc": encode_fit(fit, requests)}
        if not directory.has_earlier_results:  # those are replaced only by a complete set
            directory.write_files(saved_fit)
        main = fit.effects(**requests[0])
        print(main.describe(randomised=options.randomised), flush=True)
        refits = main.refits()
        for refit in refits:
            print(f"\n{format_plain_text([refit.sentence])}", flush=True)
        others = [fit.effects(**request) for request in requests[1:]]
        checks = fit.check(main) if options.all_checks else main.checks
        print(f"\n{checks.format_brief()}", flush=True)

    from gapmed_bayes.api.reporting import ReportBundle  # print the results before importing Matplotlib

    bundle = ReportBundle(
        [main, *others], checks, title=options.title, randomised=options.randomised, timelines=options.timelines
    )
    files = {
        "effects.csv": render_csv(main.summary()),
        "curves.csv": render_csv(main.curves(smooth=True)),
        "parameters.csv": render_csv(fit.summary(level=analysis.effects.level).reset_index()),
        **saved_fit,
        "arms.csv": render_csv(bundle.tabulate_arms()),
    }
    files |= {f"effects_{refit.name}.csv": render_csv(refit.summary()) for refit in refits if refit.available}
    if (marker_curves := bundle.get_marker_curves()) is not None:
        files["markers.csv"] = render_csv(marker_curves)
    if others:
        files["all_effects.csv"] = render_csv(bundle.tabulate_effects())
    if (contrasts := bundle.tabulate_contrasts()) is not None:
        files["contrasts.csv"] = render_csv(contrasts)
    files["checks.csv"] = render_csv(checks.summary())
    files |= bundle.render_files(is_final=not analysis.sensitivity.requested)
    if options.supplement:
        files |= bundle.render_supplement_files()
    directory.write_files(files, remove_others=True)
    pdf_count = sum(name.endswith(".pdf") for name in files)
    other_names = ", ".join(name for name in files if not name.endswith(".pdf"))
    print(f"\nWrote to {directory.path}: {other_names}, and {pdf_count} PDF files of figures", flush=True)

    uses_processes = get_thread_count() > 1 and datasets[0].n_subjects <= _MAX_SUBJECTS_FOR_PROCESSES
    with open_process_pool() if uses_processes and analysis.sensitivity.requested else nullcontext() as executor:
        results = _run_sensitivities(main, analysis.sensitivity, directory, executor)
    if analysis.sensitivity.requested:
        directory.write_files(bundle.render_files(results))


def _run_sensitivities(
    effects: Effects, options: SensitivityOptions, directory: OutputDirectory, executor: Executor | None
) -> list[Sensitivity]:
    """Run the analyses in `options`, and write each table when it is ready. A failure is reported and skipped."""
    results = []
    for assumption, values in options.requested.items():
        try:
            result = effects.sensitivity(assumption, values=values, executor=executor)
        except (ModelError, BrokenExecutor) as error:  # a worker may be killed for lack of memory
            print(f"\nSensitivity to {assumption} failed. {error}", flush=True)
            continue
        name = f"sensitivity_{assumption}.csv"
        directory.write_files({name: render_csv(result.summary())})
        sentence = f"Sensitivity to {assumption}, in {name}. {result.sentence}"
        print(f"\n{format_plain_text([sentence])}", flush=True)
        results.append(result)
    return results
