"""What the user wrote: graphs of nodes, each an op applied to tensors."""
