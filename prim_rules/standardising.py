"""The former home of `standardized_gradients`."""

from prim_rules.normalizations import standardized_gradients

standardised_gradients = standardized_gradients
