"""Predicting a program's time: what it does, what a machine charges, and measuring the machine."""
