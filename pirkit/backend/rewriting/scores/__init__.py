"""Scores: a long-by-long product of little depth, and what is computed from it element by element, as in attention.

They are never stored. Each *pass* computes them anew, a block of rows at a time, but for those that a mask hides.
"""
