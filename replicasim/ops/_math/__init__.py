"""Arithmetic, reductions, matrix products, random numbers and optimiser updates."""
