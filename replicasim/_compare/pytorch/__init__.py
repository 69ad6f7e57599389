"""Capturing a run of a PyTorch script.

On each rank, `tracer` follows the script and repeats its ops in float64. In the process that
compares, which needs no PyTorch, `merge` makes one capture of the ranks' traces.
"""
