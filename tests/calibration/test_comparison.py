import shutil
from html.parser import HTMLParser

import msgspec
import numpy as np
import pytest

from calibration.evaluation.comparison import Comparison, compare, compute_paired_interval
from calibration.evaluation.report import write_report
from calibration.evaluation.results import ModelInfo, Outputs
from calibration.evaluation.scoring import evaluate_directory
from tvta.data import dvslip
from tvta.errors import TvtaError
from tvta.metrics.confidence import Confidence


def make_outputs(predictions, words=("action", "young"), **model):
    """Two clips of each of two words."""
    vocabulary = dict(zip(words, [("FV", "SB"), ("Y",)], strict=True))
    clips = {f"{word}/{n}.npy": "" for word in words for n in range(2)}
    visemes = [("FV", "SB"), ("SB", "L", "L"), (), ("Y",)]
    logits = np.eye(2, dtype="<f4")[predictions].tobytes()
    return Outputs(
        1, ModelInfo(words[0], "cpu", "int8", 10**6, vocabulary, **model), 2.0, clips, [0, 0, 1, 1], logits, visemes
    )


def test_row_matches_expected_values():
    comparison = Comparison([make_outputs([0, 0, 1, 1]), make_outputs([0, 1, 1, 1])])
    row = comparison.rows[1]
    assert (row.accuracy, row.acc1, row.acc2, row.agreement, row.drop_points) == (0.75, 0.5, 1, 0.75, 25)
    assert (row.max_logit_error, row.viseme_error_rate) == (1, (0 + 3 + 1 + 0) / 6)
    comparison.require_max_drop(25)
    with pytest.raises(TvtaError, match=r"loses 25\.00 points"):
        comparison.require_max_drop(24.9)


def test_acceptance_matches_expected_values():
    scored = make_outputs([0, 0, 0, 1])
    logits = np.float32([[3, 0], [0.2, 0], [3, 0], [0, 3]])  # correct, below threshold, incorrect, still
    model = msgspec.structs.replace(scored.model, confidence=Confidence(threshold=0.7))
    scores = msgspec.structs.replace(scored, model=model, logits=logits.tobytes(), still=[3]).compute_scores()
    assert (scores["accuracy"], scores["kept"], scores["kept_accuracy"]) == (0.75, 0.5, 0.5)


def test_summary_matches_expected_values():
    scored = msgspec.structs.replace(make_outputs([1, 1, 0, 1]), split="val", speakers=["ann", "bob", None, "bob"])
    summary = scored.summary()
    assert summary["by_word"] == {"action": {"clips": 2, "accuracy": 0}, "young": {"clips": 2, "accuracy": 0.5}}
    assert summary["confusions"] == [
        {"word": "action", "answer": "young", "clips": 2},
        {"word": "young", "answer": "action", "clips": 1},
    ]
    assert scored.format_lines() == [
        "Accuracy 25.00%, Acc1 0.00%, Acc2 50.00%, viseme error rate 66.67% on 4 val clips",
        "At the threshold of 0.00: false reject rate 0.00%",
        "Accuracy of the accepted clips 25.00%",
        "Expected calibration error 48.1 points",  # each prediction has e / (e + 1), or 73.1%
        "",
        "By word, lowest accuracy first:",
        "  action    0.0% of 2",
        "  young    50.0% of 2",
        "",
        "By speaker, lowest accuracy first:",
        "  ann    0.0% of 1, false reject rate 0.00%",
        "  bob   50.0% of 2, false reject rate 0.00%",
        "",
        "Most frequent confusions:",
        "    2  action, predicted as young",
        "    1  young, predicted as action",
    ]


def make_outputs_with_negatives(vocabulary_size=2):
    """With a threshold of 0.7, a margin of 3 is accepted and one of 0.2 is rejected."""
    rows = [  # label, speaker, the first two logits
        (0, "ann", [3, 0]),
        (0, "ann", [0.2, 0]),
        (1, "bob", [3, 0]),
        (-1, "ann", [0, 3]),
        (-1, "ann", [0, 0.2]),
        (-1, "cy", [0, 3]),  # rejected by the front end
        (-1, None, [0.2, 0]),
    ]
    labels, speakers, logits = map(list, zip(*rows, strict=True))
    logits = np.pad(np.float32(logits), ((0, 0), (0, vocabulary_size - 2)), constant_values=-50)
    vocabulary = {f"word{index}": () for index in range(vocabulary_size)}
    model = ModelInfo("model", "cpu", "int8", 1, vocabulary, confidence=Confidence(threshold=0.7))
    clips = {str(index): "" for index in range(len(rows))}
    return Outputs(3, model, 1.0, clips, labels, logits.tobytes(), None, speakers=speakers, still=[5])


def test_error_rates_match_expected_values_overall_and_by_speaker():
    outputs = make_outputs_with_negatives()
    summary, (_, row) = outputs.summary(), Comparison([outputs, make_outputs_with_negatives()]).rows
    keys = ("clips", "accuracy", "false_reject_rate", "negatives", "false_accept_rate")
    assert [summary[key] for key in keys] == [getattr(row, key) for key in keys] == [3, 2 / 3, 1 / 3, 4, 1 / 4]
    assert [(name, *(rates[key] for key in keys)) for name, rates in summary["by_speaker"].items()] == [
        ("bob", 1, 0, 0, 0, None),
        ("ann", 2, 1, 0.5, 2, 0.5),
        ("cy", 0, None, None, 1, 0),
    ]
    assert summary["confusions"] == [{"word": "word1", "answer": "word0", "clips": 1}]
    assert outputs.format_lines()[1].endswith("false reject rate 33.33%, false accept rate 25.00% of 4 negatives")


def test_report_counts_words_of_split_not_of_model(tmp_path):
    write_report(Comparison([make_outputs_with_negatives(51)] * 2), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "3 test clips of 2 words, and 4 negatives." in page and "false accepts" in page and "word50" not in page


def test_acc1_and_acc2_require_dvslip_vocabulary():
    assert tuple(map(len, (*dvslip.SUBSETS.values(), dvslip.WORDS))) == (50, 50, 100)
    assert "Acc1" not in Comparison([make_outputs([0, 0, 1, 1], ("action", "zebra"))]).format_table()[0]


def test_paired_interval_covers_true_drop():
    draws = np.random.default_rng(0).multinomial(900, [0.012, 0.007, 0.981], 4000)
    intervals = np.array([compute_paired_interval(loss_count, gain_count, 900) for loss_count, gain_count, _ in draws])
    assert 0.94 < ((intervals[:, 0] <= 0.5) & (intervals[:, 1] >= 0.5)).mean() < 0.97


def test_report_escapes_markup_in_words(tmp_path):
    words, tags, text = ("<script>", '"&é'), set(), []
    bundle = make_outputs([1, 0, 0, 1], words, sensitivity={"<script>": 0.5})
    write_report(Comparison([make_outputs([0, 0, 1, 1], words), bundle]), tmp_path / "report.html")
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = text.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert {*words, "<script>/0.npy", "2 of 4 clips."} <= set(text)
    assert "svg" in tags and not {"script", "src", "href"} & tags


def test_unrelated_file_is_not_overwritten(int8_bundle, data, tmp_path):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(TvtaError, match="not written by this command"):
        write_report(Comparison([make_outputs([0, 0, 1, 1])]), tmp_path / "mine")
    with pytest.raises(TvtaError, match="not a complete file from"):
        evaluate_directory(int8_bundle, data, save=tmp_path / "mine")
    assert (tmp_path / "mine").read_text() == "mine"


@pytest.fixture(scope="module")
def saved(run, data, tmp_path_factory):
    evaluate_directory(run.directory, data, save=(path := tmp_path_factory.mktemp("saved") / "pytorch.json"))
    return path


def test_saved_outputs_equal_direct_evaluation(run, saved, int8_bundle, data):
    direct, indirect = (compare(reference, [int8_bundle], data).outputs for reference in (run.directory, saved))
    for one, other in zip(direct, indirect, strict=True):
        assert one == msgspec.structs.replace(other, latency_ms=one.latency_ms)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda first, _: first.unlink(), "is missing"),
        (lambda first, second: shutil.copy(second, first), "differs"),
        (lambda first, _: shutil.copy(first, first.with_name("new.npy")), "is not among them"),
    ],
)
def test_clips_that_differ_from_saved_outputs_raise(saved, int8_bundle, data, tmp_path, change, message):
    shutil.copytree(data / "test", tmp_path / "test")
    change(*sorted((tmp_path / "test" / "yes").iterdir())[:2])
    with pytest.raises(TvtaError, match=rf"test/yes/\w+\.npy {message}"):
        compare(saved, [int8_bundle], tmp_path)
