"""The evidence: one command per claim. Run `python -m experiments.NAME` from the repository root."""
