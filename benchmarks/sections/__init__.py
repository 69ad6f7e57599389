"""What is compared. Each section takes `Settings` and yields `Comparison`s."""
