"""Ops that make tensors, or move them between host, remote buffers and tiles."""
