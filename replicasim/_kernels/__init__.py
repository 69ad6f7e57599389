"""NumPy code that several ops share."""
