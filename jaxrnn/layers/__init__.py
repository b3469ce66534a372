"""Layers without a recurrence of their own, and the containers that compose cells."""
