"""Results for people: a terminal summary, an HTML page, and tables."""
