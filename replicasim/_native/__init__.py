"""Native kernels: from formulas to machine code on the host, and loading that on the ranks."""
