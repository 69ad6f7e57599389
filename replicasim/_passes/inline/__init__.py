"""From an Ir's graphs to a Program's first steps."""
