"""A compiled program as plain data: steps, buffers, views and options."""
