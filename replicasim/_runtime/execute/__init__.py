"""A replica's memory and its run loop."""
