"""Random combinations of design, formula, mediator, frailty, structure, priors and method, each from one seed."""

from dataclasses import dataclass
from random import Random

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from gapmed_bayes.model.terms.mediator_formula import DEFAULT_MEDIATOR

SUBJECT_COUNT, MAX_FOLLOW_UP = 150, 24
TYPES, CAUSES = ("hf", "other stay"), ("cardiac", "the rest")
MARKERS = ("cd4", "tumour size")

# Each row has equivalent formulas. All include main effects, so that no model depends on a covariate's origin.
FORMULAS = [
    ("z", "1 + z", "C(z)"),
    ("z + x", "x + z", "z + center(x)", "scale(x) + `z`", "z + x + z"),
    ("z * x", "z + x + z:x", "x:z + x + z", "C(z) * scale(x)"),
    ("z + x + I(x**2)", "z + poly(x, 2)", "I(x**2) + x + z"),
    ("z + x + I(z * x)", "I(x * z) + z + x"),
    ("z + bs(x, df=4)", "bs(x, df=4) + z"),
    ("z + log(dose)", "z + log2(dose)"),
    ("z + site", "C(site) + z"),
    ("z * site + x", "x + site + z + site:z"),
    ("z + sex + x", "x + C(sex) + z"),
    ("z + w", "w + z", "z + center(w)"),
    ("z * w + x", "x + w + z + w:z"),
]
# {0} is the event type, and {1} and {2} are times.
MEDIATORS = [
    ("count({0})",),
    ("any({0})", "at_least(1, {0})", "steps(1, {0})", "capped(1, {0})"),
    ("log1p(count({0}))",),
    ("capped(3, {0})",),
    ("steps(2, {0})", "any({0}) + at_least(2, {0})"),
    ("count({0}) + recent({1}, {0})", "recent({1}, {0}) + count({0})"),
    ("any({0}) + since_last({0})", "since_last({0}) + at_least(1, {0})"),
    ("rate({2}, {0})",),
    ("cumulative({0})",),
    ("aftermath({0})",),
    ("cumulative({0}) + aftermath({0})", "aftermath({0}) + cumulative({0})"),
    ("count({0}) + bend(count({0}))", "bend(count({0})) + count({0})"),
    ("count({0}) + bend(count({0}), 1, 2) + aftermath({1}, {2}, {0})",),
    ("count({0}) + count({0}):z", "z:count({0}) + count({0})"),
    ("any({0}) + any({0}):x + any({0}):z", "any({0}):z + any({0}):scale(x) + any({0})"),
    ("count({0}) + count({0}):w + recent({1}, {0})",),
    ("count({0}) + count({0}):site", "count({0}):C(site) + count({0})"),
    ("count({0}) + aftermath({0}) + aftermath({0}):z", "aftermath({0}):z + aftermath({0}) + count({0})"),
    ("any({0}) + aftermath({0}) + aftermath({0}):site",),
    ("steps(2, {0}) + any({0}):x", "at_least(1, {0}):x + steps(2, {0})"),
    ("count({0}) + count({0}):x + bend(count({0})) + bend(count({0})):x",),
]
IN_EPISODE_TERMS = [
    ("",),
    (" + in_episode",),
    (" + in_episode + in_episode:z", " + z:in_episode + in_episode"),
]
LABELS = {
    "recurrence": "admission",
    "death": "death from any cause",
    "hf": "heart failure",
    "cardiac": "cardiac death",
    "z": {"label": "treatment", 1: "drug <new>"},
    "x": "age in years",
    "clinic": "hospital",
}
PRIORS = {
    "site_sd": [gm.Prior("Fixed", value=0.3), gm.Prior("Exponential", lam=2)],
    "site_correlation": [gm.Prior("Fixed", value=0), gm.Prior("Uniform", lower=0, upper=1)],
    "frailty_scale": [gm.Prior("Fixed", value=0.7), gm.Prior("LogNormal", mu=-0.3, sigma=0.5)],
    "frailty_shape": [gm.Prior("Normal", mu=0, sigma=0.3)],
    "marker_subject_sd": [gm.Prior("Fixed", value=0.001), gm.Prior("HalfNormal", sigma=50)],
    "marker_log_sd": [gm.Prior("Normal", mu=0, sigma=5)],
    "own_loading": [gm.Prior("Fixed", value=0.4), gm.Prior("HalfNormal", sigma=0.5)],
}
# These groups include parameters in a marker's units, for which no one prior is plausible.
UNIT_DEPENDENT_PREFIXES = ("marker_", "intercurrent_effect")
OTHER_PRIORS = [
    gm.Prior("Normal", mu=0.1, sigma=0.5),
    gm.Prior("StudentT", mu=0, sigma=0.5, nu=4),
    gm.Prior("Fixed", value=0.1),
    gm.Prior("Fixed", value=0),
]
PYMC_PRIORS = [
    gm.Prior("Normal", mu=0, sigma=gm.Prior("HalfNormal", sigma=1)),
    gm.Prior("Laplace", mu=gm.Prior("Normal", mu=0, sigma=0.5), b=gm.Prior("Gamma", alpha=4, beta=8)),
    gm.Prior("TruncatedNormal", mu=0.2, sigma=0.7, lower=-1),
]


@dataclass(frozen=True)
class Combination:
    """The features that one seed selects.

    `time_scale` multiplies every time, and `formula_variant` selects among equivalent formulas and mediators.
    Only combinations with `uses_pymc` have site effects or nested priors, since each needs a compilation.
    """

    seed: int
    time_scale: float = 1.0
    formula_variant: int = 0
    uses_pymc: bool = False

    def choose_option(self, key, *choices):
        """Choose with a separate random stream per `key`, so that a new feature leaves other choices unchanged.

        The text of `key` is part of the stream's seed.
        """
        return Random(f"{self.seed} {key}").choice(choices)

    def choose_formula(self, key, rows):
        """Choose a row of equivalent formulas, and return the one that `formula_variant` selects."""
        equivalents = self.choose_option(key, *rows)
        return equivalents[self.formula_variant % len(equivalents)]

    @property
    def time_pattern(self):
        return self.choose_option("shape", "continuous", "continuous", "coarse", "one recurrence", "time 0")

    @property
    def method(self):
        return self.choose_option("method", *["laplace"] * 5, *["ml"] * 3, "nuts")

    @property
    def types(self):
        return self.choose_option("types", *[("",)] * 5, TYPES, TYPES, TYPES[:1])

    @property
    def causes(self):
        return self.choose_option("causes", *[("",)] * 3, CAUSES)

    @property
    def episode_pattern(self):
        patterns = ["none at entry", "some at entry", "all at entry", "mostly zero-length"]
        return self.choose_option("episodes", *[None] * 3, *patterns) if len(self.types) == 1 else None

    @property
    def is_weighted(self):
        return not self.has_sites and self.choose_option("weights", False, False, True)

    @property
    def has_late_entry(self):
        return self.choose_option("late entry", False, False, False, True)

    # The numbers in the next three keys keep these processes out of the default seeds that have the slowest calls.

    @property
    def markers(self):
        return self.choose_option("markers 292", *[()] * 4, MARKERS[:1], MARKERS[:1], MARKERS)

    @property
    def switching_arms(self):
        return self.choose_option("switching 68", *[()] * 5, (0,), (0, 1))

    @property
    def has_dropout(self):
        return self.choose_option("dropout hazard 17", False, False, False, True)

    @property
    def has_sites(self):
        return self.uses_pymc and self.seed % 4 != 3

    @property
    def times(self):
        return [6 * self.time_scale, 12 * self.time_scale]

    def simulate_base_rows(self):
        """Simulate start-stop rows without sites, weights, episodes or late entry."""
        rng = np.random.default_rng(self.seed)
        return pd.DataFrame(
            [row for subject in range(SUBJECT_COUNT) for row in _simulate_subject(subject, self.time_pattern, rng)]
        )

    def simulate_rows(self):
        rows, rng = self.simulate_base_rows(), np.random.default_rng([self.seed, 1])
        rows = rows.assign(
            clinic=self._assign_clinics(rows.id), weight=rng.choice([1, 1, 2, 5], SUBJECT_COUNT)[rows.id]
        )
        if self.episode_pattern:
            rows = _add_episodes(rows, self.episode_pattern, self.time_pattern, rng)
        rows = self._add_later_events(rows)
        entry = rng.uniform(40, 60, SUBJECT_COUNT)[rows.id] if self.has_late_entry else 0
        time_columns = [name for name in ("start", "stop", "end") if name in rows]
        return rows.assign(**{name: (entry + rows[name]) * self.time_scale for name in time_columns})

    def build_events(self, rows=None):
        def map_codes(names, all_codes):
            return {name: name for name in names} if len(names) > 1 else {names[0]: all_codes}

        rows = self.simulate_rows() if rows is None else rows
        event_codes = {"recurrent": map_codes(self.types, TYPES), "terminal": map_codes(self.causes, CAUSES)}
        marker_options = {"measurements": _select_visits(rows), "measurement_time": "day", "markers": self.markers}
        return gm.read_events(
            rows.drop(columns=["is_visit", *MARKERS]),
            **(marker_options if self.markers else {}),
            intercurrent={"rescue": "rescue"} if self.switching_arms else None,
            dropout="withdrew" if self.has_dropout else None,
            **{option: codes.get("", codes) for option, codes in event_codes.items()},
            id="id",
            start="start",
            time="stop",
            status="event",
            censored="none",
            ties="separate",
            # A dropped index event becomes the episode at entry.
            index_event="drop" if self.episode_pattern else "keep",
            end="end" if self.episode_pattern else None,
            weights="weight" if self.is_weighted else None,
            late_entry="restart" if self.has_late_entry else None,
            labels=self.choose_option("labels", None, self._select_labels()),
        )

    def build_model(self):
        """Return the model, with the default priors."""
        return gm.JointModel(
            {name: self._build_recurrent(name) for name in self.types},
            {name: self._build_terminal(name) for name in self.causes},
            episode=self.episode_pattern
            and self.choose_option("episode part", None, gm.Episode(**self._build_structure("episode"))),
            frailty=self.choose_option("frailty", "normal", "normal", "normal", "gamma", "mixture", "none"),
            exposure="z",
            time_varying=self.choose_option("time-varying terms", None, None, None, True, False),
            **self._build_later_processes(),
        )

    def choose_priors(self, table):
        """Return priors for a few of the groups and parameters in the prior table `table`."""
        rng, priors = Random(self.seed), {}
        by_group = table.index.groupby(table.index.str.partition("[").get_level_values(0))
        groups = [group for group in by_group if not group.endswith("_level")]
        groups = [group for group in groups if group in PRIORS or not group.startswith(UNIT_DEPENDENT_PREFIXES)]
        for group in rng.sample(groups, min(len(groups), rng.choice([0, 1, 2, 3]))):
            prior = rng.choice(PRIORS.get(group, OTHER_PRIORS))
            parameter = rng.choice(list(by_group[group]))
            priors[rng.choice([group, parameter])] = prior
        if self.uses_pymc:
            unbounded = [group for group in groups if group not in PRIORS]
            prior = rng.choice(PYMC_PRIORS)
            priors[rng.choice(unbounded)] = prior
        return priors

    def _add_later_events(self, rows):
        """Add switches at the changes of w, dropouts, and the markers' values at the start of most rows."""
        rng = np.random.default_rng([self.seed, 2])
        is_last, is_uneventful = rows.id != rows.id.shift(-1), rows.event == "none"
        switches = is_uneventful & ~is_last & rows.z.isin(self.switching_arms) & (rng.random(len(rows)) < 0.5)
        drops_out = is_uneventful & is_last & self.has_dropout & (rng.random(len(rows)) < 0.4)
        rows = rows.assign(event=rows.event.mask(switches, "rescue").mask(drops_out, "withdrew"))
        is_first_at_time = ~rows.duplicated(["id", "start"])
        rows["is_visit"] = is_first_at_time & ((rows.start == 0) | (rng.random(len(rows)) < 0.8))
        for name, (mean, sd) in zip(MARKERS, [(350, 120), (0.02, 0.004)], strict=True):
            noise = rng.normal(size=SUBJECT_COUNT)[rows.id] + rng.normal(size=len(rows))
            rows[name] = mean + sd * (noise - 0.5 * rows.z * (rows.start > 0))
        return rows

    def _build_later_processes(self):
        """Return options of `JointModel` for the markers, the intercurrent event and dropout."""
        history = " + ".join(f"count(`{name}`)" if name else "count" for name in self.types)
        formula = self.choose_formula("marker formula", FORMULAS)
        marker = self.choose_option(
            "marker model", None, gm.Marker(formula, history=history, spacing=2 * self.time_scale, knots=[])
        )
        switch = self.choose_option(
            "switch model", None, gm.Intercurrent(**self._build_structure("switch"), history="none")
        )
        dropout = self.choose_option(
            "dropout model", None, gm.Dropout(**self._build_structure("dropout"), history=history)
        )
        return {
            "markers": {"cd4": marker} if marker and self.markers else None,
            "intercurrent": {"rescue": switch} if switch and self.switching_arms else None,
            "dropout": dropout if self.has_dropout else None,
        }

    def _select_labels(self):
        events = [*(name or "recurrence" for name in self.types), *(name or "death" for name in self.causes)]
        return {name: label for name, label in LABELS.items() if name in (*events, "z", "x", "clinic")}

    def _assign_clinics(self, ids):
        """Return the clinic of each id. The first subject is the only one in their clinic."""
        cluster_ids = ids // 2 if self.has_sites else ids
        clinic_count = self.choose_option("clinics", 1, 2, 9) if self.has_sites else 3
        numbers = (1 + cluster_ids % clinic_count).where(ids > 0, 0)
        names = "clinic " + numbers.astype(str)
        with_unused_level = names.astype(pd.CategoricalDtype(["closed", *sorted(set(names), reverse=True)]))
        return self.choose_option("clinic levels", 100 + numbers, numbers / 2, names, with_unused_level)

    def _build_formula(self, hazard_key):
        formula = self.choose_formula(f"{hazard_key} formula", FORMULAS)
        if self.has_late_entry:
            formula += " + entry_time"
        site_hazards = self.choose_option("site hazards", "recurrent", "terminal", ("recurrent", "episode", "terminal"))
        if self.has_sites and hazard_key.startswith(site_hazards):
            formula += " + (1 | clinic)"
        return formula

    def _build_structure(self, hazard_key):
        structure = self.choose_option(
            f"{hazard_key} structure",
            *[{}] * 4,
            {"strata": "centre"},
            {"by_period": self.choose_formula(f"{hazard_key} formula", FORMULAS), "periods": [7.5 * self.time_scale]},
            {"cuts": [3 * self.time_scale, 8 * self.time_scale]},
            {"cuts": 2},
        )
        baseline = self.choose_option(f"{hazard_key} baseline", "piecewise", "piecewise", "spline")
        return structure | {"formula": self._build_formula(hazard_key), "baseline": baseline}

    def _build_recurrent(self, name):
        hazard_key = f"recurrent {name}"
        classes = self.choose_option(
            f"{hazard_key} classes",
            *[{}] * 4,
            {"classes": 1},
            {"classes": 3},
            {"clock": "total"},
            {"clock": "total", "classes": 2},
            {"by_class": self.choose_formula(f"{hazard_key} formula", FORMULAS)},
            {"loading_by_class": True},
        )
        return gm.Recurrent(**self._build_structure(hazard_key) | classes)

    def _build_terminal(self, name):
        hazard_key = f"terminal {name}"
        mediator_formula = " + ".join(self._build_mediator(hazard_key, event_type) for event_type in self.types)
        if self.episode_pattern:
            mediator_formula += self.choose_formula(f"{hazard_key} in episode", IN_EPISODE_TERMS)
        default = self.choose_formula(hazard_key, [(DEFAULT_MEDIATOR, "aftermath+count+bend( count )")])
        mediator = self.choose_option(f"{hazard_key} mediator", *[mediator_formula] * 6, *[default] * 3, None)
        associations = ["shared"] * 3 + ["none"] + ["interaction"] * (len(self.types) == 1)
        associations += ["correlated"] * (len(self.causes) == 1)
        association = self.choose_option(hazard_key, *associations)
        return gm.Terminal(**self._build_structure(hazard_key), mediator=mediator, association=association)

    def _build_mediator(self, hazard_key, event_type):
        text = self.choose_formula(f"{hazard_key} {event_type} terms", MEDIATORS)
        if not event_type:
            text = text.replace("({0})", "").replace(", {0}", "")
        return text.format(f"`{event_type}`", 1 * self.time_scale, 4 * self.time_scale)


def _select_visits(rows):
    return rows.loc[rows.is_visit, ["id", "start", *MARKERS]].rename(columns={"start": "day"})


def _add_episodes(rows, episode_pattern, time_pattern, rng):
    """Give each recurrence an end before the next one. The last episode may end after the follow-up."""
    entry_fraction = {"some at entry": 0.3, "all at entry": 1}.get(episode_pattern, 0)
    first_rows = rows[rows.stop > 0].drop_duplicates("id")
    index_events = first_rows[rng.random(len(first_rows)) < entry_fraction].assign(stop=0.0, event=TYPES[0])
    rows = pd.concat([index_events, rows[rows.stop > 0]]).sort_values("id", kind="stable", ignore_index=True)
    onsets = rows[rows.event.isin(TYPES)]
    time_to_next = (onsets.groupby("id").stop.shift(-1) - onsets.stop).fillna(np.inf)
    lengths = np.minimum(rng.exponential(2 - onsets.z), time_to_next * rng.uniform(0.3, 0.9, len(onsets)))
    if episode_pattern == "mostly zero-length":
        lengths *= rng.random(len(onsets)) < 0.1
    return rows.assign(end=onsets.stop + (np.ceil(lengths) if time_pattern == "coarse" else lengths))


def _simulate_subject(subject, time_pattern, rng):
    """Simulate start-stop rows from a frailty model with excess mortality after each recurrence. w changes once."""
    covariates = {
        "id": subject,
        "z": subject % 2,
        "x": rng.normal(),
        "dose": rng.uniform(1, 10),
        "sex": rng.choice(["f", "m"]),
        "site": rng.choice(["east", "north", "south"]),
        "centre": rng.choice(["a", "b"]),
    }
    relative_hazard = np.exp(rng.normal(0, 0.7) - 0.5 * covariates["z"] + 0.3 * covariates["x"])
    censoring_time = rng.uniform(MAX_FOLLOW_UP / 2, MAX_FOLLOW_UP)
    change_time, w_values = rng.uniform(2, 15), rng.random(2)
    history = [(0.0, rng.choice(TYPES))] if time_pattern == "time 0" and rng.random() < 0.1 else []
    time, terminal_outcome = 0.0, "none"
    while time < censoring_time and terminal_outcome == "none":
        time += rng.exponential(0.25)
        is_recent = bool(history) and time - history[-1][0] < 2
        rate = 0 if time_pattern == "one recurrence" and history else 0.15 * relative_hazard
        if rng.random() < 0.25 * 0.03 * relative_hazard * np.exp(0.15 * min(len(history), 4) + 0.7 * is_recent):
            terminal_outcome = rng.choice(CAUSES)
        elif rng.random() < 0.25 * rate and time < censoring_time:
            history.append((time, rng.choice(TYPES)))
    if time_pattern == "coarse":
        time, change_time = np.ceil(time), np.ceil(change_time)
        history = list({np.ceil(event_time): event_type for event_time, event_type in history}.items())
    covariate_changes = {change_time: "none"} if change_time < time else {}
    stops = [*sorted((covariate_changes | dict(history)).items()), (time, terminal_outcome)]
    starts = [0.0, *(stop for stop, _ in stops[:-1])]
    return [
        covariates | {"start": start, "stop": stop, "event": event, "w": w_values[int(stop > change_time)]}
        for start, (stop, event) in zip(starts, stops, strict=True)
    ]
