"""The default model on the real data sets: python -m benchmarks.real_data."""

import warnings

import pandas as pd

import gapmed_bayes as gm

# The formula, the contrast and the time.
ANALYSES = {
    "hfaction_cpx12": ("trt", ("trt", 0, 1), 3),
    "hfaction": ("trt_ab + age60", ("trt_ab", 0, 1), 36),
    "readmission": ("chemo + sex + dukes", ("dukes", "A-B", "D"), 1460),
    "colorectal": ("treatment + prev.resection", ("treatment", "S", "C"), 2),
    "bladder1": ("treatment + number + size", ("treatment", "placebo", "thiotepa"), 48),
}


def print_analysis(name):
    """Print the check verdicts, the model comparison and the NIE for one data set."""
    formula, contrast, time = ANALYSES[name]
    default = gm.JointModel(formula, exposure=contrast[0])
    events = gm.load_dataset(name)
    models = {
        "count": default.with_terminal(mediator="count"),
        "constant": default.replace(time_varying=False),
        "default": default,
        "gamma": default.replace(frailty="gamma"),
        "mixture": default.replace(frailty="mixture"),
        "Model II": default.with_terminal(association="interaction"),
    }
    fits = {label: model.fit(events, seed=1, progress=False) for label, model in models.items()}
    verdicts = pd.DataFrame({label: {check.name: check.verdict for check in fit.checks} for label, fit in fits.items()})
    compared = {label: fits[label] for label in ("count", "constant", "default")}
    table = gm.compare(compared, progress=False)[["elpd_diff", "diff_se"]]
    nie = {label: fit.effects(*contrast, times=[time]).summary().iloc[1] for label, fit in compared.items()}
    table = table.join(pd.DataFrame(nie).T[["estimate", "lower", "upper"]])
    print(f"{name}\n{verdicts.to_string()}\n{table.astype(float).round(4).to_string()}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.FitWarning)
    for name in ANALYSES:
        print_analysis(name)
