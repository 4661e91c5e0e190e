"""Lossy compression of float arrays, for slow links."""

from oxteam.codecs.feedback import ErrorFeedback
from oxteam.codecs.quantise import CODECS, Codec

__all__ = ["CODECS", "Codec", "ErrorFeedback"]
