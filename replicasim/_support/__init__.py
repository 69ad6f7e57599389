"""What every layer shares: array types, source lines and the wording of numbers."""
