"""Whether a script gives the same results at two replica counts."""
