"""Weights and states from and to other libraries."""
