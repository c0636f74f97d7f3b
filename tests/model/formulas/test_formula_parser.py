import contextlib
import random
from functools import cache

import pytest

import gapmed_bayes as gm
from tests.model.formulas.helpers import encode_formula


@pytest.mark.parametrize(
    ("formula", "hint"),
    [
        ("x + strata(g)", "strata='site'"),
        ("x + cluster(id)", "read_events(id=...)"),
        ("x + frailty(id)", "has a frailty"),
        ("x + (x | g)", "only supported random effect"),
        ("factor(small)", "C(x)"),
        ("as.factor(small)", "C(x)"),
        ("factor (small)", "C(x)"),
        ("log (x)", "no space before its bracket"),
        ("x + .", "list them"),
        ("bs(x, knots=[1, 2])", "Knots lie at quantiles"),
        ("C(g, ref='b')", "reference_levels="),
        ("splines::ns(x, 3)", "bs(x, df=4)"),
        ("Surv(x, y) ~ g", "read_events"),
        ("tt(x)", "by_period"),
        ("x + x^2", "I(x**2)"),
        ("log(x)**2", "I(x**2)"),
        ("I(x^2)", "I(x**2)"),
        ("x + x*x", "I(x**2)"),
        ("x:h:`x`", "I(x**2)"),
        ("x - y", "I(x - y)"),
        ("x / 10", "I(age / 10)"),
        ("x > 1", "I(age >= 60)"),
        ("I(x > 1 & y < 2)", "(x > 1) * (x < 2)"),
        ("I(0 < x < 1)", "(x > 1) * (x < 2)"),
        ("x|y", "a * b"),
        ("x y", "Join terms with +"),
        ("log(x, 2)", "log2(x)"),
        ("poly(x, 2, raw=TRUE)", "True and False"),
        ("I(x + (g == 'c'))", "Unknown level 'c'"),
        ("I(x + (y == 'c'))", "compares numbers with the text"),
        ("log(g)", "applies arithmetic to text"),
        ("((x + y))**40", "limit on design columns"),
        ("center(x, _state=1)", "not allowed"),
    ],
)
def test_formula_error_suggests_supported_syntax(formula, hint):
    with pytest.raises(gm.ModelError) as error:
        encode_formula(formula)
    assert hint in str(error.value)


@pytest.mark.parametrize(
    "code",
    [
        "open('{}', 'w')",
        "I(x.to_csv('{}'))",
        "{{np.save('{}', x)}}",
        "I([open('{}', 'w') for _ in x])",
        "I(9**4**4**4**4)",
    ],
)
def test_formulas_do_not_execute_code(trial, tmp_path, code):
    for model in (
        gm.JointModel(code.format(tmp_path / "ran")),
        gm.JointModel("z", gm.Terminal("z", mediator=f"count:I({code.format(tmp_path / 'ran')})")),
    ):
        with pytest.raises(gm.ModelError):
            model.prior_table(trial)
    assert not list(tmp_path.iterdir())


def test_fuzzed_formulas_raise_only_model_or_data_errors(trial):
    rng, accepted_count = random.Random(1), 0
    operands = [
        "count",
        "recent(1)",
        "any",
        "aftermath",
        "bend(count",
        "since_last",
        "rate(",
        "log1p(",
        "steps(2)",
        "z",
        "x",
        "C(",
        "I(",
        "bs(",
        "1",
        "0",
        "1e400",
    ]
    operators = ["+", "+", "+", ":", "*", ")", "(", ",", "`", "-", "**", "/", "'", "{", ".", " ", ""]

    @cache  # short texts repeat
    def count_accepted(text):
        count = 0
        for build_model in (lambda: gm.JointModel("z", gm.Terminal("z", mediator=text)), lambda: gm.JointModel(text)):
            with contextlib.suppress(gm.ModelError, gm.DataError):
                count += len(build_model().prior_table(trial)) > 0
        return count

    for _ in range(1200):
        text = (
            "".join(rng.choice(operands) + rng.choice(operators) for _ in range(rng.randint(0, 2)))
            + rng.choice(operands)
            + rng.choice(["", "", ")"])
        )
        accepted_count += count_accepted(text)
    assert accepted_count > 50
