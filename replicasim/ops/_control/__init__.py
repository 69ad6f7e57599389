"""Calls, loops and branches."""
