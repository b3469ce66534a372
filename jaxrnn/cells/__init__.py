"""The recurrent cells: one file for each, with its equations and its initialiser."""
