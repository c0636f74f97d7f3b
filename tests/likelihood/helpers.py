"""Data and functions that these tests share."""

from dataclasses import replace

from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES


def resolve_case(name, subject_count):
    """Return simulated data, the model resolved on them, and the true parameter vector of case `name`.

    The design is rebuilt on the sample, so its centring differs from the setting's. The centre of an exposure with
    time-varying terms is part of the model, so it is kept.
    """
    setting = CASES[name].setting
    data = setting.simulate(subject_count, seed=1)._data
    hazard_specs = [*setting.model.recurrent.values(), *setting.model.terminal.values()]
    spec = setting.model.with_time_varying(any(hazard_spec.has_knots for hazard_spec in hazard_specs))
    model, named = resolve_model(spec, data), parameter_transforms.to_named_parameters(setting.design, setting.vector)
    if model.design.spec.exposure:
        model = replace(model, design=replace(model.design, center=setting.design.center))
    return data, model, parameter_transforms.from_named_parameters(model.design, named)
