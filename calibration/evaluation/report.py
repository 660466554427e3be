"""A comparison as one self-contained HTML page."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np

from calibration.evaluation.charts import draw_latency_chart, draw_rejection_chart
from calibration.evaluation.comparison import Comparison
from calibration.evaluation.markup import create_element
from calibration.evaluation.results import MAX_CONFUSIONS, Outputs
from tvta.metrics.confidence import NEGATIVE_LABEL
from tvta.metrics.evaluation import Evaluation
from tvta.util.storage import require_replaceable_file, write_atomically

PREAMBLE = '<!doctype html>\n<html lang="en" data-tvta-report>'
TITLE = "TVTA comparison"
MAX_CHANGED_CLIPS = 200
RESULTS_CAPTION = "The drop is in accuracy points, with a paired interval. Latency is the median from events to logits."
LATENCY_CAPTION = "Bars show the 95% interval against the reference."
REJECTION_CAPTION = "A higher threshold accepts fewer clips, with a higher accuracy. A dot marks each model's own."


def require_replaceable(path: Path) -> None:
    require_replaceable_file(path, PREAMBLE.encode())


def write_report(comparison: Comparison, path: Path | str) -> None:
    """Write the page at `path`. Raises `TvtaError` if a file other than an earlier report is there."""
    require_replaceable(Path(path))
    (reference, *bundles), rows = comparison.outputs, comparison.rows
    word_count = len(set(reference.labels) - {NEGATIVE_LABEL})
    negatives = f", and {rows[0].negatives:,} negatives" if rows[0].negatives else ""
    introduction = f"{rows[0].clips:,} {reference.split} clips of {word_count} words{negatives}."
    body = create_element(
        "body",
        create_element("h1", TITLE),
        create_element("p", f"{introduction} The reference is {rows[0].path}."),
        _create_section("Results", RESULTS_CAPTION, _create_table(comparison.format_table(), 2), is_wide=True),
        _create_section("Accuracy against latency", LATENCY_CAPTION, draw_latency_chart(rows)),
        _create_section("Accuracy against acceptance", REJECTION_CAPTION, draw_rejection_chart(comparison.outputs)),
        _render_confusions(comparison.outputs),
        *(
            _render_changes(bundle, reference)
            for bundle, row in zip(bundles, rows[1:], strict=True)
            if row.agreement < 1
        ),
        *(_render_sensitivity(bundle) for bundle in bundles if bundle.model.sensitivity),
    )
    head = create_element(
        "head",
        create_element("meta", charset="utf-8"),
        create_element("meta", name="viewport", content="width=device-width"),
        create_element("title", TITLE),
        create_element("style", (files("calibration.evaluation") / "report.css").read_text("utf-8")),
    )
    page = PREAMBLE + "".join(tostring(part, "unicode", method="html") for part in (head, body)) + "</html>\n"
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(page.encode(errors="replace"))


def _create_section(title: str, caption: str, content: Element, is_wide: bool = False) -> Element:
    children = (create_element("h2", title), create_element("p", caption), create_element("div", content))
    return create_element("section", *children, class_="wide" * is_wide)


def _create_table(rows: Iterable[Sequence[Element | str]], text_column_count: int) -> Element:
    """The first of `rows` contains the headings. Columns after `text_column_count` are numeric."""
    table = create_element("table")
    for row in rows:
        tag = "td" if len(table) else "th"
        cells = (create_element(tag, cell, class_="number" * (i >= text_column_count)) for i, cell in enumerate(row))
        table.append(create_element("tr", *cells))
    return table


def _render_confusions(outputs: Sequence[Outputs]) -> Element:
    counts = [each.evaluation.list_confusions(list(each.model.vocabulary)) for each in outputs]
    totals: Counter[tuple[str, str]] = sum(counts, Counter())
    rows = [[*pair, *(str(count[pair]) for count in counts)] for pair, _ in totals.most_common(MAX_CONFUSIONS)]
    table = _create_table([["word", "predicted as", *(Path(each.model.path).name for each in outputs)], *rows], 2)
    return _create_section("Most frequent confusions", "The number of clips of one word predicted as another.", table)


def _render_changes(bundle: Outputs, reference: Outputs) -> Element:
    words, names = list(reference.model.vocabulary), list(reference.clips)
    before, after = reference.evaluation, bundle.evaluation
    changed = np.flatnonzero((before.predictions != after.predictions) & before.is_word).tolist()

    def render_prediction(evaluation: Evaluation, index: int) -> Element:
        label = evaluation.logits[index].argmax()
        return create_element("span", words[label], class_="correct" if label == before.labels[index] else "incorrect")

    rows = [(names[i], render_prediction(before, i), render_prediction(after, i)) for i in changed[:MAX_CHANGED_CLIPS]]
    caption = f"{len(changed)} of {before.is_word.sum():,} clips"
    caption += f"; the first {len(rows)}." if len(changed) > len(rows) else "."
    table = _create_table([["clip", "reference", "bundle"], *rows], 3)
    return _create_section(f"Changed predictions: {bundle.model.path}", caption, table)


def _render_sensitivity(bundle: Outputs) -> Element:
    model = bundle.model
    precisions = dict.fromkeys(model.float_layers, "fp16") | dict.fromkeys(model.four_bit_layers, "int4")
    max_error = max(model.sensitivity.values()) or 1
    rows: list[Sequence[Element | str]] = [["layer", "precision", "", "error"]]
    for layer, error in model.sensitivity.items():
        bar = create_element("div", class_="bar", style=f"width:{90 * error / max_error:.0f}px")
        rows.append([layer, precisions.get(layer, "int8"), bar, f"{error:.3f}"])
    caption = "The error in the top-2 margin, in logits, with only that layer in INT8."
    return _create_section(f"Layer sensitivity: {model.path}", caption, _create_table(rows, 3))
