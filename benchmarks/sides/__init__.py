"""The programs that are timed. Each takes the address to serve turns at as its first argument."""
