import pytest

import gapmed_bayes as gm

FORMULAS_BY_TYPE = {"hf": "z", "other": "z"}


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: gm.JointModel("z", frailty="gama"), "Did you mean 'gamma'"),
        (lambda: gm.JointModel("z", fraility="gamma"), "Did you mean 'frailty'"),
        (lambda: gm.Recurrent("z", clases=3), "Did you mean 'classes'"),
        (lambda: gm.Recurrent("z", cuts=[2, 1]), "positive and increasing"),
        (lambda: gm.Recurrent("z", cuts=[[1], [2], [3]]), "classes=2 lists; got 3"),
        (lambda: gm.Terminal("z", cuts=[[1], [2]]), "Terminal.cuts must be one list of cut points; got 2 lists"),
        (lambda: gm.Episode("z", cuts=[[1], [2]]), "Episode.cuts must be one list of cut points; got 2 lists"),
        (lambda: gm.Recurrent("z", cuts=5000), "limit on baseline pieces"),
        (lambda: gm.Recurrent("z", by_period="z"), "must be set together"),
        (lambda: gm.Terminal("z", mediator="cuont"), "Did you mean 'count'"),
        (lambda: gm.Terminal("z", mediator="recent"), "its window"),
        (lambda: gm.Terminal("z", mediator="since_last"), "requires any"),
        (lambda: gm.Terminal("z", mediator="steps(1e9)"), "limit on mediator terms"),
        (lambda: gm.Terminal("z", mediator=None, association="interaction"), "needs a mediator"),
        (lambda: gm.JointModel(FORMULAS_BY_TYPE, gm.Terminal("z", mediator="count")), "must name one"),
        (lambda: gm.Terminal("z", mediator="bend(age)"), "must be count"),
        (lambda: gm.Terminal("z", mediator="aftermath(3, 1)"), "must increase"),
        (lambda: gm.Terminal("z", mediator="aftermath + aftermath(1)"), "same curve twice"),
        (lambda: gm.Terminal("z", cuts=3.0), r"cuts=3 for that many pieces, or cuts=\[3\]"),
        (lambda: gm.JointModel(FORMULAS_BY_TYPE, gm.Terminal("z", mediator="count(hff)")), "Did you mean 'hf'"),
        (
            lambda: gm.JointModel(FORMULAS_BY_TYPE, gm.Terminal("z", mediator="count(hf)", association="interaction")),
            "several event types is not",
        ),
        (
            lambda: gm.JointModel("z", gm.Terminal("z", association="correlated"), frailty="gamma"),
            "frailty='gamma' is not",
        ),
        (
            lambda: gm.JointModel(gm.Recurrent("z", clock="total"), gm.Terminal("z", mediator="cumulative")),
            "absorbs it",
        ),
        (lambda: gm.JointModel(gm.Recurrent("z", by_class="z", by_period="z", periods=[1])), "by_class with by_period"),
        (lambda: gm.Prior("Normal", mean=0), "Unknown Normal argument"),
    ],
)
def test_model_constructors_reject_invalid_arguments(construct, message):
    with pytest.raises(gm.ModelError, match=message):
        construct()
