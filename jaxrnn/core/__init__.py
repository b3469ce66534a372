"""The public entry points, their argument checks, and the primitive that joins a plan to a back end."""
