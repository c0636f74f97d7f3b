"""Property tests on random combinations of features.

COMBINATIONS=300 runs 300 combinations for each property, and COMBINATIONS=300:400 the next 100. Each combination makes
one slow call: SLOW_CALLS="setting study" selects others, and FAST_CALLS_ONLY=1 skips them. Combinations that use PyMC
take about 20 s each, so PYMC_COMBINATIONS sets their number separately.
"""

import ast
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import computation, influence, model_expansion, predictive, suites
from gapmed_bayes.diagnostics.sensitivity import SensitivityRequest, build_mechanism_variants, build_variants
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.effect_draws import make_request_simulator
from gapmed_bayes.effects.estimands import compute_contrasts
from gapmed_bayes.effects.request import Request
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.resolved_model import resolve_model
from gapmed_bayes.model.terms.mediator_formula import format_mediator
from tests.helpers import allow_fit_warning
from tests.integration.combinations import Combination

VALIDATION_ERRORS = (gm.ModelError, gm.DataError)
# "ml" detects a likelihood without a maximum only while optimising. Any other valid model must fit.
NO_MAXIMUM_PATTERN = "method='ml' (cannot estimate|puts the frailty's variance at 0)"
ML_UNSUPPORTED_PATTERN = r"method='ml' with (\(1 \| clinic\)|a nested prior) is not supported"
UNSUPPORTED_COMBINATION_PATTERN = (
    r"(is|are) not supported\.|needs a mediator|at_least\(\d\).* are constant, or collinear"
)
SKIPPED_CHECK_PATTERN = "is not supported|constant, or collinear|No mode was found"


def get_seeds(default_count, variable="COMBINATIONS"):
    return range(*map(int, os.environ.get(variable, str(default_count)).split(":")))


def list_combinations(default_count, default_pymc_count=0):
    without_pymc = [pytest.param(Combination(seed), id=str(seed)) for seed in get_seeds(default_count)]
    pymc_seeds = get_seeds(default_pymc_count, "PYMC_COMBINATIONS")
    with_pymc = [pytest.param(Combination(seed, uses_pymc=True), id=f"pymc {seed}") for seed in pymc_seeds]
    return without_pymc + with_pymc


def find_supported_combination(combination, with_priors):
    """Return this combination, or the next supported one, with its events and model."""
    while True:
        events = combination.build_events()
        try:
            model = combination.build_model()
            table = model.prior_table(events)
        except VALIDATION_ERRORS as error:
            if not all(re.search(UNSUPPORTED_COMBINATION_PATTERN, line) for line in str(error).splitlines()):
                raise
            combination = replace(combination, seed=combination.seed + 100_000)
            continue
        model = model.replace(priors=combination.choose_priors(table) if with_priors else {})
        print(combination, combination.time_pattern, combination.method, model)
        return combination, events, model


def fit_with_fallback(model, events, method):
    """Fit by `method`, or by "laplace" if "ml" raises an expected `ModelError`."""
    options = {"seed": 1, "chains": 2, "draws": 15, "progress": False}
    try:
        return model.fit(events, method=method, **options)
    except gm.ModelError as error:
        assert re.match(f"{NO_MAXIMUM_PATTERN}|{ML_UNSUPPORTED_PATTERN}", str(error))
        return model.fit(events, method="laplace", **options)


def assert_no_unexpected_errors(checks):
    """Assert that every error that a check caught has an expected message, and return `checks`."""
    for check in checks:
        for reason in check.observation.split("It could not ")[1:]:
            assert re.search(SKIPPED_CHECK_PATTERN, reason), f"{check.name}: {reason}"
    return checks


def assert_finite(table, *ignored_columns):
    numbers = table.drop(columns=list(ignored_columns), errors="ignore").select_dtypes("number")
    assert len(table)
    assert np.isfinite(numbers).all(axis=None), table[~np.isfinite(numbers).all(axis=1)].to_string()


def assert_printable(result):
    for text in (str(result), result._repr_html_()):
        assert text
        assert not re.search(r"\bnan\b", text), text


def assert_drawable(figure):
    assert figure.axes
    figure.draw_without_rendering()


def call_or_expect_error(is_undefined, call):
    """Return the result of `call`, or assert that it raises a `ModelError` if `is_undefined`."""
    if not is_undefined:
        return call()
    with pytest.raises(gm.ModelError):
        call()


def has_mediator_for_every_cause(model):
    return all(hazard_spec.mediator for hazard_spec in model.terminal.values())


def list_scales(combination):
    scales = ["survival", "rmst", "risk_ratio", "cumulative_incidence"]
    return [*scales, "time_out_of_episode"] if combination.episode_pattern else scales


def compute_max_newton_gain(parameter_vector, table, indices):
    """Return the largest log-likelihood gain of a Newton step in one of `indices`. It is about half a chi-square."""
    current = evaluate_likelihood(parameter_vector, table)
    gains = [0]
    for index in indices:
        direction = np.arange(len(parameter_vector)) == index
        perturbed = evaluate_likelihood(parameter_vector + 1e-5 * direction, table)
        curvature = (current.gradient - perturbed.gradient)[index] / 1e-5
        if curvature > 0:
            newton_step = current.gradient[index] / curvature * direction
            gains.append(evaluate_likelihood(parameter_vector + newton_step, table).total - current.total)
    return np.nanmax(gains)


class PublicCalls:
    """Assertions on the public calls of one fit."""

    def __init__(self, combination, model, fit, directory):
        self.combination, self.model, self.fit, self.directory = combination, model, fit, directory
        self.rng, self.design = Random(combination.seed), fit._first_posterior.design
        self.scale = self.rng.choice(list_scales(combination))
        self.request = {
            "times": combination.times,
            "scale": self.scale,
            "decomposition": self.rng.choice(["pure_direct", "total_direct", "average"]),
            "carry_forward": "w" in self.design.columns,
            "external": ["w"] * ("w" in self.design.columns),
        }
        self.effects = fit.effects("z", 0, 1, **self.request)
        self.has_frailty = model.frailty != "none"
        self.has_curves = not all(re.match("rate|cumulative", mediator.term.name) for mediator in self.design.mediators)

    def check_summaries(self):
        fit, effects = self.fit, self.effects
        for result in (fit, assert_no_unexpected_errors(fit.checks), effects):
            assert_printable(result)
        assert_finite(fit.summary(), "hazard_ratio", "hazard_ratio_lower", "hazard_ratio_upper")
        stacked_draws = fit.idata["posterior"].to_dataset().to_stacked_array("all", ["chain", "draw"])
        assert_finite(stacked_draws.isel(chain=0).to_pandas())
        assert np.isfinite(fit.log_likelihood()).all()
        assert_finite(effects.summary(bands=self.rng.choice(["pointwise", "simultaneous"])))
        for method in (effects.probability_positive, effects.controlled_direct, effects.recurrences):
            assert_finite(method())
        assert_finite(effects.hazard_ratios())
        proportions = effects.proportion_mediated()
        assert (np.isfinite(proportions.estimate) == (proportions.note == "")).all()
        assert_finite(fit.residuals())
        if (frailties := call_or_expect_error(not self.has_frailty, fit.frailties)) is not None:
            assert_finite(frailties)
        has_zero_loadings = not fit._first_posterior.draws[:, self.design.find_parameter_indices("loading")].any()
        if (association := call_or_expect_error(has_zero_loadings, fit.rate_association)) is not None:
            assert_finite(association[association.quantity == "correlation"])
            assert association.notna().all(axis=None)  # a rate's mean can be infinite, and so the covariance
        if curves := call_or_expect_error(not self.has_curves, fit.mediator_curves):
            assert_printable(curves)
            assert_finite(curves.summary())
        assert_printable(fit.events)
        if self.combination.markers:
            assert set(self.combination.markers) < set(effects.summary().via)
        baselines = fit.baselines()
        assert_printable(baselines)
        assert_finite(baselines.summary(), "class")
        if site_effects := call_or_expect_error(not self.model.site, fit.site_effects):
            assert_printable(site_effects)
            assert_finite(site_effects.summary())

    def check_save_and_load(self):
        fit = self.fit
        fit.save(self.directory / "fit.nc")
        loaded = gm.load_fit(self.directory / "fit.nc")
        pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
        pd.testing.assert_frame_equal(loaded.priors, fit.priors)
        pd.testing.assert_frame_equal(fit.model.prior_table(fit.events), fit.priors)
        assert np.allclose(loaded.log_likelihood(), fit.log_likelihood())
        assert str(loaded.baselines()) == str(fit.baselines())
        assert np.array_equal(loaded._first_posterior.data.weights, fit._first_posterior.data.weights)

    def check_plots(self):
        assert_drawable(self.effects.plot(cox=self.scale in ("survival", "rmst", "risk_ratio")))
        assert_drawable(self.effects.plot_curves())
        assert_drawable(self.fit.events.plot())
        assert_drawable(self.fit.baselines().plot())
        if self.model.site:
            assert_drawable(self.fit.site_effects().plot())
        if self.combination.markers:
            assert_drawable(self.fit.marker_curves().plot())
        if self.has_curves:
            assert_drawable(self.fit.mediator_curves().plot())

    def check_diagnostics(self):
        checks = assert_no_unexpected_errors(self.fit.check(self.effects))
        assert_printable(checks)
        for check in checks:
            assert_printable(check)
            assert check.picture is None or check.plot().axes

    def check_report(self):
        self.fit.report(self.directory / "report.html", self.effects, checks=self.fit.checks)
        assert not re.search(r"\bnan\b", (self.directory / "report.html").read_text("utf-8"))
        refit = self.effects.zero_loading()
        assert refit.available or re.search(NO_MAXIMUM_PATTERN, refit.sentence)

    def check_predict(self):
        rows = self.combination.simulate_rows()
        alive = rows.groupby("id").event.transform("last").isin(["none", "withdrew"])
        histories = self.combination.build_events(rows[alive & (rows.id <= rows.id[alive].unique()[2])])
        times = [histories._data.exit.max() + 1]
        forecast = self.fit.predict(histories, times=times, carry_forward=True, extrapolate=True)
        assert_finite(forecast)
        assert forecast.estimate.between(0, 1).all()

    def check_prior_predictive(self):
        for check in self.model.prior_predictive(self.fit.events, draws=10, seed=1):
            assert_finite(check.table)

    def check_to_arviz(self):
        tree = self.fit.to_arviz()
        assert ("prior" in tree) == (self.fit.method != "ml")
        assert ("posterior_predictive" in tree) == ("log_likelihood" in tree) == (not self.combination.is_weighted)
        for group in tree.children.keys() - {"sample_stats"}:
            for name, variable in tree[group].data_vars.items():
                assert np.isfinite(variable).all(), f"{group}: {name}"

    def check_to_setting(self):
        """Assert that the simulator and the likelihood, which are separate implementations, define one model."""
        setting, rng = self.fit.to_setting(), np.random.default_rng(0)
        parameter_vector = prior_draws.resample_site_effects(setting.design, setting.vector, rng)
        trial = setting.sample_trial(3000, rng, parameter_vector)
        table = pack_likelihood_data(replace(self.fit._first_posterior.model, design=setting.design), trial)
        assert compute_max_newton_gain(parameter_vector, table, range(1, len(parameter_vector))) < 10

    def check_study(self):
        effects = {"exposure": "z", "reference": 0, "comparison": 1} | self.request
        fit = {"method": "laplace", "chains": 2, "draws": 15}
        study = gm.Study(self.fit.to_setting(), n=300, replicates=1, effects=effects, fit=fit, seed=1)
        with ThreadPoolExecutor(1) as executor:
            result = study.run(self.directory / "study", executor=executor, progress=False)
        assert "failed" not in set(result.estimates().status), str(result)
        assert_finite(result.estimates()[["true", "estimate", "lower", "upper"]])

    def check_build(self):
        """Assert that the PyMC model's initial point is the mode, with the same log-likelihood as the fit."""
        if pymc_model := call_or_expect_error(self.combination.is_weighted, lambda: self.model.build(self.fit.events)):
            compute_log_likelihood = pymc_model.compile_logp(pymc_model["events"], sum=False, mode="FAST_COMPILE")
            actual = compute_log_likelihood(pymc_model.initial_point())[0]
            posterior = fit_with_fallback(self.model, self.fit.events, "laplace")._first_posterior
            expected = compute_pointwise_log_likelihood(posterior.mode, posterior.packed)
            assert actual == pytest.approx(expected, abs=0.02)

    def check_compare(self):
        simple_fit = fit_with_fallback(gm.JointModel("z", frailty="none"), self.fit.events, "laplace")
        assert_finite(gm.compare([self.fit, simple_fit], folds=2, progress=False))

    def check_compare_mechanisms(self):
        is_undefined = not self.has_frailty or not has_mediator_for_every_cause(self.model)
        table = call_or_expect_error(is_undefined, lambda: self.fit.compare_mechanisms(progress=False))
        if table is not None:
            assert_finite(table)

    def check_sensitivity(self, assumption, values):
        lacks_frailty = assumption == "confounding" and not self.has_frailty
        has_unsupported_scale = assumption == "acute" and self.scale == "time_out_of_episode"
        analysis = call_or_expect_error(
            lacks_frailty or has_unsupported_scale or (assumption == "dropout" and not self.combination.has_dropout),
            lambda: self.effects.sensitivity(assumption, values=values, progress=False),
        )
        if analysis:
            assert_printable(analysis)
            assert_finite(analysis.summary(), "acute", "weight")
            assert_drawable(analysis.plot())
            for reason in analysis.sentence.split("gave no result: ")[1:]:
                assert re.match(NO_MAXIMUM_PATTERN, reason)

    def check_acute_sensitivity(self):
        self.check_sensitivity("acute", [self.rng.choice([1, np.inf])])

    def check_confounding_sensitivity(self):
        self.check_sensitivity("confounding", [self.rng.choice([0, 1])])

    def check_cuts_sensitivity(self):
        self.check_sensitivity("cuts", [2])

    def check_dropout_sensitivity(self):
        self.check_sensitivity("dropout", [2])

    def check_frailty_sensitivity(self):
        self.check_sensitivity("frailty", [self.rng.choice(["normal", "gamma", "mixture", "none"])])

    def check_mediator_sensitivity(self):
        self.check_sensitivity("mediator", ["count + bend(count) + aftermath"])


# A combination's seed indexes this table, so its order determines which calls run by default.
SLOW_CALLS = {
    "arviz": PublicCalls.check_to_arviz,
    "setting": PublicCalls.check_to_setting,
    "prior_predictive": PublicCalls.check_prior_predictive,
    "predict": PublicCalls.check_predict,
    "checks": PublicCalls.check_diagnostics,
    "compare": PublicCalls.check_compare,
    "mechanisms": PublicCalls.check_compare_mechanisms,
    "acute": PublicCalls.check_acute_sensitivity,
    "confounding": PublicCalls.check_confounding_sensitivity,
    "cuts": PublicCalls.check_cuts_sensitivity,
    "frailty": PublicCalls.check_frailty_sensitivity,
    "mediator": PublicCalls.check_mediator_sensitivity,
    "plots": PublicCalls.check_plots,
    "build": PublicCalls.check_build,
    "study": PublicCalls.check_study,
    "report": PublicCalls.check_report,
    "dropout": PublicCalls.check_dropout_sensitivity,
}


@allow_fit_warning
@pytest.mark.slow
@pytest.mark.parametrize("combination", list_combinations(len(SLOW_CALLS), default_pymc_count=1))
def test_public_calls_return_finite_results_or_raise_model_error(combination, tmp_path):
    default_slow_call = list(SLOW_CALLS)[combination.seed % len(SLOW_CALLS)]
    slow_calls = os.environ.get("SLOW_CALLS", default_slow_call).split()
    combination, events, model = find_supported_combination(combination, with_priors=True)
    calls = PublicCalls(combination, model, fit_with_fallback(model, events, combination.method), tmp_path)
    calls.check_summaries()
    calls.check_save_and_load()
    if os.environ.get("FAST_CALLS_ONLY"):
        return
    for name in slow_calls:
        try:
            SLOW_CALLS[name](calls)
        except gm.ModelError as error:  # a refit by "ml" may find no maximum, as a fit may
            assert re.search(NO_MAXIMUM_PATTERN, str(error))


@pytest.mark.parametrize("combination", list_combinations(2, default_pymc_count=1))
def test_default_model_variants_are_valid_for_the_data(combination):
    _, events, model = find_supported_combination(combination, with_priors=True)
    model = model.replace(episode=resolve_model(model, events._data).user_spec.episode)
    assumptions = ["frailty", "mediator", "cuts", *["confounding"] * (model.frailty != "none")]
    variants = []
    for assumption in assumptions:
        variants += build_variants(model, SensitivityRequest(to=assumption)).values()
    if model.frailty != "none" and has_mediator_for_every_cause(model):
        variants += build_mechanism_variants(model).values()
    for variant in variants:
        assert len(variant.prior_table(events))


def evaluate_at_mode(fit, times, arms, scale):
    """Return each subject's log-likelihood and the effects at the mode. Neither has posterior sampling noise."""
    posterior = fit._first_posterior
    request = Request(
        exposure="z",
        reference=arms[0],
        comparison=arms[1],
        times=times,
        scale=scale,
        carry_forward="w" in posterior.design.columns,
    )
    design = posterior.design
    _, population_arms = prepare_request(design, posterior.data, request)
    simulator = make_request_simulator(design, population_arms, request, posterior.mode, [1], lag=0)
    curves = simulator.simulate_reference(512).mean(axis=0)
    effects = compute_contrasts(curves, len(design.mediating_hazards), request)
    log_likelihood = compute_pointwise_log_likelihood(posterior.mode, posterior.packed)
    return pd.Series(log_likelihood, posterior.data.ids).sort_index(), effects


def recode_rows(rows):
    """Shuffle the rows, and change origins, units and reference levels. z = 0 and 1 become 3 and 1."""
    rows = rows.assign(z=3 - 2 * rows.z, x=60 + 12 * rows.x, w=5 - 100 * rows.w, dose=rows.dose / 1000)
    rows = rows.assign(cd4=rows.cd4 + 1000, weight=rows.weight * 37.5, clinic=-pd.factorize(rows.clinic)[0])
    return rows.replace({"f": "woman", "east": "west", "a": "c"}).sample(frac=1, random_state=0)


@pytest.mark.parametrize("combination", list_combinations(5))
def test_effects_are_invariant_to_recoding_and_equivalent_formulas(combination):
    combination, events, model = find_supported_combination(combination, with_priors=False)
    time_scale = combination.choose_option("unit", 30.4375, 1 / 12)
    recoded = replace(combination, time_scale=time_scale, formula_variant=1 + combination.seed % 4)
    scale = combination.choose_option("scale", *list_scales(combination))
    is_time_scale = scale in ("rmst", "time_out_of_episode")
    print(scale, recoded.build_model())
    fit = fit_with_fallback(model, events, "ml" if combination.method == "ml" else "laplace")
    recoded_events = recoded.build_events(recode_rows(recoded.simulate_rows()))
    recoded_fit = fit_with_fallback(recoded.build_model(), recoded_events, fit.method)
    assert recoded_fit.method == fit.method

    likelihood, effects = evaluate_at_mode(fit, combination.times, (0, 1), scale)
    recoded_likelihood, recoded_effects = evaluate_at_mode(recoded_fit, recoded.times, (3, 1), scale)
    # A density is per unit of time, and the restricted mean is a time.
    data = events._data
    hazards = fit._first_posterior.design.hazards
    event_counts = sum(np.bincount(hazard.find_events(data)[0], minlength=len(data)) for hazard in hazards)
    recoded_likelihood += pd.Series(event_counts, data.ids) * np.log(time_scale)
    recoded_effects /= time_scale if is_time_scale else 1
    print(fit.method, np.abs(recoded_likelihood - likelihood).max(), np.abs(recoded_effects - effects).max())
    assert np.abs(recoded_likelihood - likelihood).max() < 1e-3
    assert np.abs(recoded_effects - effects).max() < 1e-4 * (combination.times[-1] if is_time_scale else 1)


def parse_options(text):
    """Parse keyword arguments such as "classes=4, cuts=None" into a dictionary."""
    keywords = ast.parse(f"call({text})", mode="eval").body.keywords
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}


def replace_hazard_options(model, kind, get_changes, names=None):
    """Return `model` with the options `get_changes(hazard_spec)` in its hazards of `kind`, or in those in `names`."""
    if kind == "episode":
        return model.replace(episode=model.episode.replace(**get_changes(model.episode)))
    hazard_specs = getattr(model, kind)
    changed = {
        name: spec.replace(**get_changes(spec)) for name, spec in hazard_specs.items() if not names or name in names
    }
    return model.replace(**{kind: hazard_specs | changed})


def apply_advice(advice, model):
    """Return the model after applying `advice` literally, or None if it leaves the choice to the user."""
    if match := re.match(r"Fit ((?:frailty|time_varying)=.*?)(?:, so |\.)", advice):
        return model.replace(**parse_options(match[1]))
    if match := re.match(r"Fit (association=.*?)\.", advice):
        return model.with_terminal(**parse_options(match[1]))
    if match := re.match(r"Give the (recurrent|episode|terminal) part .*?: (.*?)\.", advice):
        return replace_hazard_options(model, match[1], lambda _: parse_options(match[2]))
    if match := re.match(r"Set (.*) in the (\w+) part(?: of '(.*?)')?\.", advice):
        return replace_hazard_options(model, match[2], lambda _: parse_options(match[1]), match[3] and [match[3]])
    if match := re.match(r"Add (.*) to the mediator(?: of '(.*?)')?", advice):

        def add_terms(hazard_spec):
            return {"mediator": " + ".join(filter(None, [hazard_spec.mediator, match[1]]))}

        return replace_hazard_options(model, "terminal", add_terms, match[2] and [match[2]])
    if match := re.match(r"Take (.*) out of the mediator", advice):

        def remove_term(hazard_spec):
            return {"mediator": format_mediator(term for term in hazard_spec.terms if term.name != match[1]) or None}

        return replace_hazard_options(model, "terminal", remove_term)
    if match := re.match(r"Put (\w+) in the formula for (.*)", advice):

        def add_covariate(hazard_spec):
            return {"formula": f"{hazard_spec.formula} + {match[1]}"}

        if "'episode end'" in match[2]:
            model = replace_hazard_options(model, "episode", add_covariate)
        for kind, pooled_name in (("recurrent", "recurrence"), ("terminal", "death")):
            if names := [name for name in getattr(model, kind) if repr(name or pooled_name) in match[2]]:
                model = replace_hazard_options(model, kind, add_covariate, names)
        return model
    assert re.match("Report|Check|Use|Ask|Specify|Model|Merge|Read|Remove|Fit with|Give .*loading|Add inter", advice)
    return None


@allow_fit_warning
@pytest.mark.parametrize("seed", get_seeds(1))
def test_check_advice_gives_a_valid_and_different_model(seed, monkeypatch):
    for module in (predictive, model_expansion):  # every check fails, and so gives its advice
        monkeypatch.setattr(module, "FALSE_POSITIVE_RATE", np.inf)
    monkeypatch.setattr(computation, "QUADRATURE_TOLERANCE", -1)
    monkeypatch.setattr(computation, "MIN_MODE_WEIGHT", -1)
    monkeypatch.setattr(influence, "_LARGE_SHIFT", -1)
    monkeypatch.setattr(suites, "_REPLICA_COUNT", 10)
    _, events, model = find_supported_combination(Combination(seed), with_priors=True)
    fit = fit_with_fallback(model, events, "laplace")
    model = model.replace(episode=fit._first_posterior.model.user_spec.episode)

    advice_texts = {check.advice for check in assert_no_unexpected_errors(fit.check(exposure="z")).failed}
    assert len(advice_texts) > 3
    for advice in advice_texts:
        print(advice)
        if changed := apply_advice(advice, model):
            if "Drop any prior" in advice:
                names = changed.replace(priors={}).prior_table(events).index
                valid_keys = {*names, *(name.partition("[")[0] for name in names)}
                changed = changed.replace(
                    priors={key: prior for key, prior in model.priors.items() if key in valid_keys}
                )
            table = changed.prior_table(events)
            assert changed.frailty != model.frailty or set(table.index) != set(fit.priors.index), advice
