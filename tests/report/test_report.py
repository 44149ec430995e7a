import html.parser
import io
import json
import pickle
import re

import numpy as np
import pytest
from rich.cells import cell_len

import nanguard as ng
from support import INF, NAN, values

LONG = "model.encoder.layers.11.self_attention.query_key_value.lora_A.default.weight.grad"
HOSTILE = "[bold red]:smile:</td><script>\x1b[2J\n\u202e名前"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def report():
    broken = values((300, 400), ((299, 7), NAN), ((12, 345), -INF), dtype=np.float16)
    return ng.scan({"healthy": values(3), LONG: broken, HOSTILE: INF, "thing": object()})


def on_terminal(report, monkeypatch, columns, **options):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TERM", "xterm")
    report.print(file=(file := Terminal()), **options)
    return re.sub(r"\x1b\[[\d;]*m", "", file.getvalue())


def test_it_is_a_read_only_mapping_with_no_truth_value(report):
    assert list(report) == ["healthy", LONG, HOSTILE]
    assert dict(report.bad) == {LONG: report[LONG], HOSTILE: report[HOSTILE]}
    for mapping in (report, report.bad, report.unread, report.notes):
        with pytest.raises(TypeError):
            mapping["new"] = None
    with pytest.raises(TypeError, match=r"\.ok"):
        bool(report)


def test_json_is_strict_and_round_trips(report):
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert list(data) == ["version", "ok", "tensors", "bad", "unread", "notes"]
    assert (data["version"], data["ok"], data["bad"]) == (1, False, [LONG, HOSTILE])
    assert data["tensors"][LONG]["first_bad"] == [12, 345]
    data["later"] = data["tensors"][LONG]["later"] = "ignored"
    assert ng.Report.from_json(json.dumps(data)) == report == pickle.loads(pickle.dumps(report))
    assert report != ng.scan(1.0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "upgrade"),
        ({"version": "1"}, "version"),
        ({"tensors": {"w": {}}}, "dtype"),
        ({"bad": ["stranger"]}, "stranger"),
        ({"ok": True}, "disagrees"),
        ({"unread": {"w": 3}}, "strings"),
    ],
)
def test_malformed_json_is_refused(report, change, cause):
    with pytest.raises(ValueError, match=cause):
        ng.Report.from_json(json.dumps({**json.loads(report.to_json()), **change}))


@pytest.mark.parametrize("text", ["", "[]", "null", "{", '{"version": 1, "min": NaN}'])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not a nanguard report"):
        ng.Report.from_json(text)


def test_bad_tensors_come_first_and_healthy_ones_are_summed_up(report):
    assert "healthy" not in str(report)
    assert "1 other tensor is finite (3 values" in str(report)
    report.print(level="all", file=(file := io.StringIO()))
    assert file.getvalue().index(LONG) < file.getvalue().index("healthy")


def test_piped_output_is_plain_and_keeps_names_whole(report, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")
    report.print()
    text = capsys.readouterr().out
    assert text == f"{report}\n"
    assert LONG in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("columns", [30, 60, 80, 100, 110, 120, 200])
def test_a_terminal_is_never_overrun_and_loses_nothing(report, monkeypatch, columns):
    text = on_terminal(report, monkeypatch, columns, level="all")
    assert max(map(cell_len, text.splitlines())) <= columns
    for figure in ("float16", "300×400", "[12, 345]", f"{report[LONG].mean:.4g}"):
        assert figure in text
    assert all(part in text for part in LONG.split("."))
    assert "…" not in text


def test_names_stay_text_on_a_terminal(report, monkeypatch):
    text = on_terminal(report, monkeypatch, 200)
    assert r"[bold red]:smile:</td><script>\x1b[2J\n\u202e名前" in text
    assert text.replace("\n", "").isprintable()


def test_names_stay_text_in_html(report):
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert r"[bold red]:smile:</td><script>\x1b[2J\n\u202e名前" in texts


def test_an_ascii_stream_gets_ascii(report):
    report.print(file=(file := io.TextIOWrapper(io.BytesIO(), "ascii")))
    assert b"300x400" in file.buffer.getvalue()
