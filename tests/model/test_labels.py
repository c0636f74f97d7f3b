import pytest

from gapmed_bayes.data.follow_up import Labels
from gapmed_bayes.model import labels, term_labels
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, pluralize_noun

DISPLAY_LABELS = DisplayLabels(
    "months",
    Labels(
        columns={"trt_ab": "treatment", "time": "time since diagnosis", "count": "CD4 count"},
        levels={"trt_ab": {"0": "usual care", "1": "exercise"}, "dose": {"1": "low dose", "2": "yes", "3": "low dose"}},
        events={"recurrence": "admission"},
    ),
    columns=("trt_ab", "time", "count", "rate", "dose"),
)


def test_noun_formatting_pluralises_and_preserves_case_of_names():
    nouns = ["new lesion", "episode of bleeding", "metastasis", "biopsy", "abscess", "falls", "MI", "stay (any)"]
    plurals = ["new lesions", "episodes of bleeding", "metastases", "biopsies", "abscesses", "falls", "MIs"]
    assert [pluralize_noun(noun) for noun in nouns] == [*plurals, "stays (any)"]
    assert pluralize_noun("transplant or death") == "transplants or deaths"
    assert [capitalize_text(name) for name in ("death", "ddC", "z", "trt_ab")] == ["Death", "ddC", "z", "trt_ab"]


def test_arm_labels_are_unambiguous():
    assert [DISPLAY_LABELS.format_arm("dose", level) for level in (1, 2, 3.0, 4)] == [
        "low dose (1)",
        "dose: yes",
        "low dose (3)",
        "dose = 4",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mediator_coef[count:trt_ab]", "number of admissions × treatment: exercise"),
        ("terminal_coef[count]", "CD4 count"),
        ("terminal_coef[rate]", "rate"),
        ("terminal_coef[C(dose)[T.1]:time]", "low dose (1) × time since diagnosis"),
        ("recent(0.5): recurrence", "within 0.5 months of admission: admission"),
        ("terminal_coef[I(time >= 60)]", "time since diagnosis ≥ 60"),
        ("terminal_coef[I(trt_ab * 2)]", "I(trt_ab * 2)"),
    ],
)
def test_term_names_use_display_labels(name, expected):
    assert term_labels.format_term(name, DISPLAY_LABELS) == expected


def test_relabelling_skips_ordinary_words_and_other_levels():
    text = "For trt_ab = 1 at time 3, trt_ab = 10 and time > 2; add count:trt_ab."
    assert labels.substitute_labels(text, DISPLAY_LABELS) == (
        "For treatment: exercise at time 3, treatment = 10 and time since diagnosis > 2; add count:trt_ab."
    )
