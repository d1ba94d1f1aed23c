"""Scores of models, triggers, filters and aggregation rules."""
