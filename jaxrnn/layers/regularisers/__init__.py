"""Wrappers that regularise the recurrence of any cell."""
