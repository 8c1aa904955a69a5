"""Gaussian moments of an activation s: E[s(U)], E[s(U) s(V)] and E[s'(U) s'(V)], at any variances."""
