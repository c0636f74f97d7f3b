"""Settings and reference calculations that several test modules share."""

from concurrent.futures import ThreadPoolExecutor

EFFECT_OPTIONS = {"exposure": "z", "reference": 0, "comparison": 1, "times": [1.5]}
STUDY_EFFECTS = {"exposure": "z", "reference": 0, "comparison": 1, "times": [1]}
STUDY_OPTIONS = {"seed": 3, "fit": {"method": "laplace", "draws": 25}, "effects": STUDY_EFFECTS}


def compute_effect_estimates(source, **options):
    return source.effects(**EFFECT_OPTIONS | options).summary().estimate.to_numpy()


def run_study(study, directory=None):
    with ThreadPoolExecutor(1) as pool:
        return study.run(directory, executor=pool, progress=False)
