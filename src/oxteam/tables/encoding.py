"""Turning a file's bytes into text."""

from functools import cache
from pathlib import Path

from oxteam.errors import UserError
from oxteam.report.progress import say

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
DEFAULT_ENCODING = "cp1252"  # what Excel saves in the Americas and Western Europe


def detect_encoding(content: bytes) -> str | None:
    """A form of Unicode, or else Windows-1252. None for what looks binary, as text with many control codes does.

    No other code page is a candidate: on the few words of a table, detectors guess wrong even for Western text.
    """
    import chardet  # only commands that read text pay for the import

    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,  # the only accent may be in the last row
        include_encodings=(*_UNICODE, DEFAULT_ENCODING),
        compat_names=False,
    )
    return found["encoding"]


def decode(path: Path, content: bytes, encoding: str | None) -> str:
    """`encoding` applies to a file that is not Unicode, so that one command can be given files of both kinds."""
    check_encoding(encoding)
    detected = detect_encoding(content)
    taken = detected if detected in _UNICODE else encoding or detected or "utf-8"
    cure = "Name its encoding with --encoding, or save it as CSV UTF-8 or as xlsx."
    try:
        text = content.decode(taken)
    except UnicodeError as error:
        raise UserError(f"{path} is not text in {taken}: {error}. {cure}") from error
    if "\0" in text:
        raise UserError(f"{path} is not text in {taken}: it holds zero bytes. {cure}")
    if encoding is None and taken == DEFAULT_ENCODING:
        _say_western_was_taken(path)
    return text


def check_encoding(name: str | None) -> None:
    try:
        if name is not None:
            "".encode(name)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"--encoding {name!r} is not a known text encoding. Give one such as cp1250 (Central European), "
            "cp1251 (Cyrillic), cp1252 (Western), gbk or shift_jis."
        ) from error


@cache  # once, though a command may read a file twice
def _say_western_was_taken(path: Path) -> None:
    say(f"{path} is not Unicode, so it was read as Windows-1252. If that is wrong, pass --encoding, such as cp1250.")
