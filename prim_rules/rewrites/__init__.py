"""Identities between ops, by family. They know no file format: `legalize` tries them on an op that a target refuses.

This package is large, so it is not imported with the rules. `prim_rules.rewrites.catalogue` imports all of it.
"""
