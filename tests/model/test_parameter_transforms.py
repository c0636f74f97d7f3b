import pytest

import gapmed_bayes as gm
from gapmed_bayes.model import parameter_transforms
from tests.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_from_named_parameters_inverts_to_named_parameters(name):
    setting = CASES[name].setting
    assert parameter_transforms.from_named_parameters(
        setting.design, parameter_transforms.to_named_parameters(setting.design, setting.vector)
    ) == pytest.approx(setting.vector)


def test_setting_error_names_missing_or_unknown_values():
    with pytest.raises(gm.ModelError, match="recurrent_coef for each of: z, class 1"):
        gm.paper_setting("I").replace(values={"recurrent_coef": [1, 2]})
    with pytest.raises(gm.ModelError, match="Did you mean 'delta1'"):
        gm.paper_setting("I").replace(values={"delta": 1})
