import dataclasses
import json
import math
from html.parser import HTMLParser

import pytest
from debug_handle_match import InputError, Place, Report, Row, Unmatched

ODD = '<b id="x">&\x1b[2J\u202e'
PLACE = Place("/src/model.py", 41, "h = self.mlp(x)", "layers.2", {"stage": 1})
REPORT = Report(
    "xnnpack",
    (
        Row(("linear",), "aten.linear.default", (), 0.0, 0.0, False),
        Row(("mul", "add"), "aten.add.Tensor", (PLACE,), 0.25, 0.125, True, "3 of 8 are over"),
        Row(("log",), "aten.log.default", (), math.inf, 1e-7, False),
    ),
    (Unmatched(("exp",), "no output depends on it"),),
)
VERSION_1 = """{"format": "debug-handle-match", "version": 1, "backend": "xnnpack", "notes": [],
"rows": [
 {"nodes": ["linear"], "op": "aten.linear.default", "places": [], "error": 0.0, "own_error": 0.0,
  "culprit": false, "detail": ""},
 {"nodes": ["mul", "add"], "op": "aten.add.Tensor", "error": 0.25, "own_error": 0.125,
  "culprit": true, "detail": "3 of 8 are over", "places": [{"filename": "/src/model.py",
  "lineno": 41, "code": "h = self.mlp(x)", "module": "layers.2", "annotation": {"stage": 1}}]},
 {"nodes": ["log"], "op": "aten.log.default", "places": [], "error": "inf", "own_error": 1e-07,
  "culprit": false, "detail": ""}],
"unmatched": [{"nodes": ["exp"], "reason": "no output depends on it", "event": ""}]}"""


def odd_report():
    place = Place(ODD, 1, ODD, ODD, {ODD: object()})
    row = Row((ODD,), ODD, (place,), math.nan, math.inf, True, ODD)
    return Report(ODD, (row,), (Unmatched((), ODD, ODD),), (ODD,))


def test_the_text_leads_with_the_culprit_and_its_line():
    assert str(REPORT).splitlines()[:7] == [
        "1 culprit in 3 rows on xnnpack.",
        "",
        "mul, add (aten.add.Tensor) is wrong: own error 0.12",
        "  at /src/model.py:41 in layers.2",
        "    h = self.mlp(x)",
        "    annotation: {'stage': 1}",
        "  3 of 8 are over",
    ]
    assert "and 2 more rows" in REPORT.table(1)


def test_assert_close():
    with pytest.raises(AssertionError, match=r"model\.py:41"):
        REPORT.assert_close()
    assert Report("eager", REPORT.rows[:1]).assert_close() is None


def test_new_keys_are_added_to_the_format_and_survive_it():
    row = dataclasses.replace(REPORT.rows[1], phase="backward", stage="codegen")
    report = Report("inductor", (row,), (), (), math.inf, (1e-3, 0.5), ("Gradients.",))
    assert Report.from_json(report.to_json()) == report
    assert json.loads(report.to_json()).keys() > json.loads(VERSION_1).keys()
    assert "inductor is further from it than eager" in str(report)


def test_a_report_of_an_earlier_release_is_read():
    for text in (VERSION_1, "\ufeff" + VERSION_1, VERSION_1.encode("utf-16")):
        assert Report.from_json(text) == REPORT


def test_any_report_is_strict_json():
    json.loads(odd_report().to_json(), parse_constant=pytest.fail)
    assert math.isnan(Report.from_json(odd_report().to_json()).rows[0].error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2.*upgrade"),
        (VERSION_1[:-9], "not a report"),
        (VERSION_1.replace('"op": "aten.log.default",', ""), "not a report.*op"),
        (VERSION_1.replace('["log"]', "[7]"), "not a report"),
        ("[]", "not a report"),
    ],
)
def test_other_json_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Report.from_json(text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_plots_each_row():
    page = Page(REPORT.to_html())
    links = [attrs.get("href") or attrs.get("src") for _, attrs in page.tags]
    assert list(filter(None, links)) == ["#row0", "#row1", "#row2"]
    (line,) = (attrs["points"] for tag, attrs in page.tags if tag == "polyline")
    heights = [float(point.split(",")[1]) for point in line.split()]
    assert heights[0] > heights[1] > heights[2]
    assert "h = self.mlp(x)" in page.text
    assert "No culprit in 0 rows" in Report("eager", ()).to_html() + str(Report("eager", ()))


def test_text_stays_text():
    page = Page(odd_report().to_html())
    assert "b" not in {tag for tag, _ in page.tags} and '<b id="x">&\\x1b[2J' in page.text
    assert all(c in "\n\N{EM SPACE}" or c.isprintable() for c in str(odd_report()) + page.text)
