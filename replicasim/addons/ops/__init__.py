"""Losses, collectives and fused ops that the applications use."""
