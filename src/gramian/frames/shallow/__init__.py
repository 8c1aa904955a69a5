"""Shallow frames: packings of lines, and what coherence guarantees."""
