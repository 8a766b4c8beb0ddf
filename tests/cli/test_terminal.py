"""The table printer and the progress line."""

import sys

from finish_guard.cli.terminal import format_table, show_progress


def test_table_aligns_wide_and_combining_characters():
    rows = [("客服", "1"), ("search", "2"), ("cafe\N{COMBINING ACUTE ACCENT}", "3")]

    assert format_table(rows) == ["客服    1", "search  2", "cafe\N{COMBINING ACUTE ACCENT}    3"]


def test_header_rule_is_as_wide_as_each_column():
    assert format_table([("app", "calls"), ("客服", "1")], has_header_rule=True)[1] == "────  ─────"


def test_progress_replaces_the_previous_line_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    show_progress("Read\x1b[2J")
    show_progress("")

    assert capsys.readouterr().err == "\r\x1b[KRead\\x1b[2J\r\x1b[K"
