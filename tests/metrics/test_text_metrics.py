import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from ldata.text.metrics import average_scores, score_example

LATIN = st.lists(st.sampled_from(["the", "Red", "café", "it's", "3.5", "x_y", "—", " ", " ", ", ", "ﬁ", "½"])).map(
    "".join
)


def test_a_worked_example():
    pairs = [
        ("the red door opens", ["the red door opens"]),
        ("rain today", ["rain", "heavy rain tomorrow"]),
        ("blue", ["a green car"]),
    ]
    assert average_scores([score_example(*pair) for pair in pairs]) == {
        **dict.fromkeys(["rouge/rouge1", "rouge/rougeL", "rouge/rougeLsum", "f1"], 55.5556),
        **dict.fromkeys(["rouge/rouge2", "exact_match"], 33.3333),
        "rouge/geometric_mean": 46.8574,
        "mean_prediction_length_characters": 10.6667,
        "num_predicted": 3,
    }


@given(prediction=LATIN, references=st.lists(LATIN, min_size=1, max_size=3))
def test_latin_text_scores_as_in_rouge_score(prediction, references):
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score_multi(references, prediction)
    scores = score_example(prediction, references)
    assert [scores[f"rouge/{name}"] for name in expected] == pytest.approx(
        [100 * x.fmeasure for x in expected.values()]
    )


def test_only_rouge_lsum_ignores_the_order_of_sentences():
    scores = score_example("Cats purr. Dogs bark.", ["Dogs bark. Cats purr."])
    assert (scores["rouge/rougeL"], scores["rouge/rougeLsum"]) == (50, 100)


@pytest.mark.parametrize(("prediction", "reference"), [("今天下雨", "今天晴朗"), ("идёт дождь", "идёт снег")])
def test_other_scripts_score(prediction, reference):
    scores = score_example(prediction, [reference])
    assert (scores["rouge/rouge1"], scores["f1"], scores["exact_match"]) == (50, 50, 0)


def test_answers_are_normalised_as_in_squad():
    scores = score_example("The  red-door!", ["no", "a reddoor"])
    assert (scores["f1"], scores["exact_match"]) == (100, 100)
