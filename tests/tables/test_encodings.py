"""Unicode reads as it is; anything else as Windows-1252, with a note, or in the encoding that the user names."""

import pytest

from oxteam import UserError
from oxteam.tables import read_rows
from oxteam.tables.table import read_table
from oxteam.team.jobs.requirements import environment_for

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WESTERN = ["é", "café", "Tromsø", "Açaí", "€5", "Straße", "5°C", "œil", "“wet”"]
OTHERS = {
    "Łubin żółty": "cp1250",
    "дуб": "cp1251",
    "пырей": "koi8-r",
    "δρυς": "cp1253",
    "杂草": "gbk",
    "麦": "shift_jis",
}


def saved(path, word, encoding, rows_above=0):
    path.write_bytes(("file,label\n" + "a.jpg,oak\n" * rows_above + f"b.jpg,{word}").encode(encoding))
    return path


def last_label(path, encoding=None):
    """By both the reader of rows and the reader of columns."""
    label = read_rows(path, encoding)[-1].cells[1]
    assert read_table(path, encoding).columns["label"].texts()[-1] == label
    return label


@pytest.mark.parametrize("named", [None, "cp1250"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_reads_in_silence_whatever_encoding_is_named(tmp_path, capsys, encoding, named):
    for word in ("oak", *WESTERN, *OTHERS):
        assert last_label(saved(tmp_path / "t.csv", word, encoding), named) == word
    assert capsys.readouterr() == ("", "")


def test_a_few_words_of_ascii_are_not_taken_for_windows_1252(tmp_path, capsys):
    (tmp_path / "t.csv").write_bytes(b"Filename,Label,Species\n")
    assert read_rows(tmp_path / "t.csv")[0].cells == ("Filename", "Label", "Species")
    assert not capsys.readouterr().err


def test_control_codes_do_not_stop_utf_8_being_read(tmp_path):
    assert last_label(saved(tmp_path / "t.csv", "\x01żółty\x1a", "utf-8")) == "\x01żółty\x1a"


@pytest.mark.parametrize(("word", "rows_above"), [*((word, 0) for word in WESTERN), ("café", 30_000)])
def test_windows_1252_is_taken_and_said_once(tmp_path, capsys, word, rows_above):
    assert last_label(path := saved(tmp_path / "t.csv", word, "cp1252", rows_above)) == word
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert not printed.out and str(path) in line and "Windows-1252" in line and "--encoding" in line


@pytest.mark.parametrize(("word", "encoding"), OTHERS.items())
def test_another_code_page_is_never_misread_in_silence(tmp_path, capsys, word, encoding):
    path = saved(tmp_path / "t.csv", word, encoding)
    assert last_label(path, encoding) == word
    assert not capsys.readouterr().err
    assert last_label(path) != word
    assert "--encoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"a,b\n1,2\n", "klingon", "'klingon' is not a known text encoding"),
        (b"a,b\n1,2\n", "hex", "'hex' is not a known text encoding"),
        (b"a,b\n1,caf\xe9\n", "utf-8", "t.csv is not text in utf-8: .* position 9.*--encoding"),
        (b"a,b\n1,\x8dx\n", None, "t.csv is not text in cp1252: .*--encoding"),
        (b"a,b\n" + b"1,2\n" * 99 + b"\0", None, "t.csv is not text"),
        (bytes(range(256)), None, "t.csv is not text"),
        (bytes(range(256)), "latin-1", "t.csv is not text"),
    ],
    ids=["unknown", "not for text", "wrongly named", "undefined byte", "zero byte", "binary", "binary, named"],
)
def test_what_cannot_be_decoded_is_refused(tmp_path, content, encoding, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / "t.csv", encoding)


def test_a_requirements_file_names_the_same_local_package_in_any_encoding(tmp_path):
    def environment(encoding, package_hash):
        (tmp_path / "r.txt").write_bytes("./données\nnumpy\n".encode(encoding))
        return environment_for(str(tmp_path / "r.txt"), {"données/setup.py": [package_hash]}, lambda command: None)

    (same,) = {environment(encoding, "a") for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")}
    assert environment("utf-16", "b") != same
