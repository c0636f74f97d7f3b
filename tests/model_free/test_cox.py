from dataclasses import replace

import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg

from gapmed_bayes.model_free.cox import fit_cox


def test_fit_cox_matches_efron_tie_handling(trial):
    data = replace(trial._data, exit=np.ceil(trial._data.exit * 4))
    matrix, stratum = data.covariates.constant[["z", "x"]].to_numpy(float), np.arange(len(data)) % 2
    expected = PHReg(data.exit, matrix, data.died.astype(int), strata=stratum, ties="efron").fit().params
    actual = fit_cox(data.exit, data.died, data.relative_weights, matrix, stratum).coefficients
    assert actual == pytest.approx(expected, abs=1e-6)
