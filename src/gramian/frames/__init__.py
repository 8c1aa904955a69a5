"""The parameter Gram: one row per unit."""
