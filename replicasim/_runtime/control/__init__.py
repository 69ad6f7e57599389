"""The host's commands, and how they reach each rank."""
