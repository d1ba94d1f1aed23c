"""How an attack, rule or defence describes itself, and how a user's own is loaded."""
