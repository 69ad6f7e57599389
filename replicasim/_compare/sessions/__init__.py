"""Capturing the tensors of a script that uses Sessions."""
