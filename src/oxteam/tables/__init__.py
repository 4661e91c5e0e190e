"""The one reader of users' tables, and a writer that keeps their text as text."""

from oxteam.tables.reader import read_rows, read_sheets
from oxteam.tables.rows import Row
from oxteam.tables.writer import csv_text

__all__ = ["Row", "csv_text", "read_rows", "read_sheets"]
