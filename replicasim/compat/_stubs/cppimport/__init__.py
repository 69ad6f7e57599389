"""Stands for the package that compiles PopXL's C++ ops, which need Graphcore's SDK."""
