"""Auditing the user's own Flower app, unchanged."""
