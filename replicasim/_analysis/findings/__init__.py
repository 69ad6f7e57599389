"""The faults and notes that `check` reports, one file a kind."""
