"""A setting with a marker, an intercurrent event and dropout."""

from scipy import stats

import gapmed_bayes as gm

PROCESS_MODEL = gm.JointModel(
    gm.Recurrent("z", cuts=[], classes=1),
    gm.Terminal("z", cuts=[], mediator="count"),
    exposure="z",
    markers={"w": gm.Marker("z", spacing=3, history="count", knots=[])},
    intercurrent={"switch": gm.Intercurrent("1", cuts=[], history="any", arms=[0])},
    dropout=gm.Dropout("z", cuts=[], history="none"),
)
PROCESS_VALUES = {
    "recurrent_rate": 0.05,
    "terminal_rate": 0.012,
    "recurrent_coef": -0.3,
    "terminal_coef": -0.4,
    "mediator_coef": 0.15,
    "frailty_variance": 0.6,
    "delta1": 0.8,
    "marker_effect_coef": [0.3, 0.5, 0.1, 0.1],
    "marker_coef": [0, -0.3, 0.05],
    "marker_delta": 0.1,
    "marker_sd": 0.5,
    "marker_subject_sd": 0.2,
    "marker_autocorrelation": 0.6,
    "intercurrent_rate": 0.005,
    "intercurrent_delta": 0.5,
    "history_coef": 2,
    "intercurrent_effect_coef": [-0.3, -0.2, 0, -0.3],
    "dropout_rate": 0.005,
    "dropout_coef": 0.5,
    "dropout_delta": 1,
}
PROCESS_SETTING = gm.Setting(
    PROCESS_MODEL, PROCESS_VALUES, {"z": stats.bernoulli(0.5), "w_at_entry": stats.norm()}, stats.uniform(24, 24)
)
