"""Labelled images, and ways to change their pixels."""
