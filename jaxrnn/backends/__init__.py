"""The ways to execute a plan. None of them knows any particular cell."""
