"""Searching for the defence whose worst case is least bad."""
