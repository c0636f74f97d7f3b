import numpy as np
import pytest
from formulaic import model_matrix

import gapmed_bayes as gm
from gapmed_bayes.model.formulas import expressions
from gapmed_bayes.model.resolved_model import resolve_model
from tests.model.formulas.helpers import TABLE, encode_formula


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("x * h", ["x", "h[T.v]", "x:h[T.v]"]),
        ("x:h", ["x:h[u]", "x:h[v]"]),
        ("C(flag):h + h", ["h[T.v]", "C(flag)[T.1]:h[u]", "C(flag)[T.1]:h[v]"]),
        ("C(`class`)", ["C(`class`)[T.1]", "C(`class`)[T.2]"]),
        ("C(class / 2)", ["C(`class` / 2)[T.0.5]", "C(`class` / 2)[T.1]"]),
        ("C((x>.5)*(y>.5))", ["C((x > 0.5) * (y > 0.5))[T.True]"]),
        ("a.b + log(a.b) + log(`x`) + `y` + y", ["a.b", "log(`a.b`)", "log(`x`)", "y"]),
        ("poly(x,2) + poly(y,1,raw=True)", ["poly(x, 2)[1]", "poly(x, 2)[2]", "poly(y, 1, raw=True)[0]"]),
        ("bs(x, degree=2)", ["bs(x, degree=2)[1]", "bs(x, degree=2)[2]"]),
        ("(x + y + h)^2 - `x`:y - h:x - 1", ["x", "y", "h[T.v]", "y:h[T.v]"]),
        ("1", []),
    ],
)
def test_encoding_names_match_those_in_saved_fits(formula, names):
    assert list(encode_formula(formula).names) == names


@pytest.mark.parametrize("formula", ["g * h * x", "g:h", "g + g:h:x", "poly(x, 2) * g", "bs(x, df=5):h", "C(flag) / y"])
def test_encoding_of_interactions_matches_formulaic(formula):
    table = TABLE.astype({"flag": int, "g": "category", "h": "category"})
    expected = model_matrix(formula, table, context={}).drop(columns="Intercept")
    assert list(encode_formula(formula).names) == list(expected)
    assert encode_formula(formula).build_matrix(TABLE) == pytest.approx(expected.to_numpy(float))


@pytest.mark.parametrize(
    "levels",
    [["I21", "I50", "I50.0"], ["1", "1.0", "2"], ["A", "__other", "b"], [2**60, 2**60 + 1, 2**60 + 2], [0.5, 1, 10]],
)
@pytest.mark.parametrize("formula", ["C(code)", "C(code):x"])
def test_encoding_gives_distinct_levels_distinct_columns(levels, formula):
    table = TABLE.assign(code=np.resize(levels, 60))
    encoding, indicators = encode_formula(formula, table), np.eye(3)[np.arange(60) % 3]
    expected = indicators[:, 1:] if formula == "C(code)" else indicators * table[["x"]].to_numpy()
    assert len(set(encoding.names)) == expected.shape[1]
    assert encoding.build_matrix(table) == pytest.approx(expected)


def test_encoding_raises_when_column_name_collides_with_level():
    with pytest.raises(gm.ModelError, match="Two design columns"):
        encode_formula("h", TABLE.assign(**{"h[T.v]": TABLE.x}))


def test_encoding_raises_when_transform_ignores_fitted_state(monkeypatch):
    monkeypatch.setitem(expressions._STATEFUL_TRANSFORMS, "center", lambda x, _state: x - x.mean())
    with pytest.raises(gm.ModelError, match="depend on other subjects"):
        encode_formula("y + center(x)")


def test_encoding_factors_lists_categorical_columns():
    assert encode_formula("g + C(class):x + C(y > .5) + I(h == 'u') + small").factors == {"g", "h", "class"}


@pytest.mark.parametrize("formula", ["log(x - .5)", "I(log(x - .5) > -1)", "C(sqrt(x - .5) > .1)", "I(1 / class)"])
def test_encoding_raises_on_undefined_values(formula):
    with pytest.raises(gm.DataError, match="infinite or undefined"):
        encode_formula(formula)


def test_design_matrix_uses_fitted_transform_state(trial):
    design = resolve_model(
        gm.JointModel("z * scale(x) + I(x > 0.5) + poly(exp(x), 2)", "bs(x, df=4)"), trial._data
    ).design
    table = trial._data.covariates.constant
    assert design.build_matrix(table[:3]) == pytest.approx(design.build_matrix(table)[:3])
