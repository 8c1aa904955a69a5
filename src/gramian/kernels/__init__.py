"""The data Gram: one row per input."""
