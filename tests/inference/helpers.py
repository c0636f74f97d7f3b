"""Data and functions that these tests share."""

from functools import cache

import gapmed_bayes as gm
from tests.public_data import load_dataset

DATASET_FORMULAS = {
    "hfaction": "trt_ab + age60",
    "readmission": "chemo + sex + dukes",
    "colorectal": "treatment + prev.resection",
}


@cache
def fit_dataset(name):
    """Return the default fit of a public data set."""
    return gm.JointModel(DATASET_FORMULAS[name]).fit(load_dataset(name), seed=1, progress=False)
