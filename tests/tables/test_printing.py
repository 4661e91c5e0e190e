"""Tables on standard output."""

from oxteam.cli.options import print_table


def test_columns_line_up_and_cells_stay_whole_and_literal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    print_table(("[b]", "n"), [("[red]a[/] :smile:", 1), ("雑草", 200)])
    assert capsys.readouterr().out.splitlines() == [
        "[b]                  n",
        "[red]a[/] :smile:    1",
        "雑草               200",
    ]
    print_table(("id", "job"), [(10, long := "a word " * 99 + "more"), (2, "")], all_left=True)
    assert capsys.readouterr().out.splitlines() == ["id  job", f"10  {long}", "2"]
