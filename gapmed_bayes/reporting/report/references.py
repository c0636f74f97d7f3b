"""The works that a report's Methods section can cite."""

from enum import Enum
from typing import NamedTuple


class Reference(Enum):
    """A work, with its in-text `citation` and its `entry` in the reference list, which follows this order."""

    GAP_TIME_MEDIATION = (
        "Niu, Zheng and Liu 2026",
        "Niu, Zheng and Liu (2026). Quantifying Direct and Indirect Effects through Joint Modeling of Terminal Events "
        "and Gap Times between Recurrent Events. Journal of Data Science. doi:10.6339/26-JDS1227",
    )
    NUTS = (
        "Hoffman and Gelman 2014",
        "Hoffman and Gelman (2014). The No-U-Turn Sampler: Adaptively Setting Path Lengths in Hamiltonian Monte Carlo. "
        "Journal of Machine Learning Research 15:1593.",
    )
    SPLIT_HMC = (
        "Shahbaba et al. 2014",
        "Shahbaba, Lan, Johnson and Neal (2014). Split Hamiltonian Monte Carlo. Statistics and Computing 24:339.",
    )
    SURVEY_WEIGHTS = (
        "Williams and Savitsky 2021",
        "Williams and Savitsky (2021). Uncertainty Estimation for Pseudo-Bayesian Inference Under Complex Sampling. "
        "International Statistical Review 89:72.",
    )
    ESTIMANDS = (
        "ICH 2019",
        "ICH (2019). E9(R1): Addendum on Estimands and Sensitivity Analysis in Clinical Trials to the Guideline on "
        "Statistical Principles for Clinical Trials.",
    )
    AGREMA = (
        "Lee et al. 2021",
        "Lee et al. (2021). A Guideline for Reporting Mediation Analyses of Randomized Trials and Observational "
        "Studies: The AGReMA Statement. JAMA 326:1045.",
    )

    def __init__(self, citation: str, entry: str) -> None:
        self.citation = citation
        self.entry = entry


class CitedText(NamedTuple):
    """One or more sentences, with the works that they cite."""

    text: str
    references: tuple[Reference, ...] = ()
