"""A step as a list of equations, and what can be worked out from it without knowing the platform."""
