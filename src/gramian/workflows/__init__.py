"""Whole jobs built from the analyses below: inspect, rank, search, train, predict."""
