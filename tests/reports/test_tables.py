from replicasim._reports.tables import table


def test_users_text_stays_text_and_wide_characters_line_up():
    rows = [["name", "n"], ["[red]x[/] :smile:", "1"], ["  漢字\x1b\n", "100"], ["", ""]]
    assert table(rows, "<>") == [
        "name                 n",
        "[red]x[/] :smile:    1",
        "  漢字\\x1b\\n       100",
        "                      ",
    ]


def test_a_narrow_terminal_cuts_nothing(monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert table([["a b " * 100, "c"]], "<<") == ["a b " * 100 + "  c"]
