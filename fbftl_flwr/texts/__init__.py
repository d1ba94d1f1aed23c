"""Texts as bytes, as tokens and as words."""
