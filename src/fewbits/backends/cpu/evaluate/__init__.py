"""Elementwise graphs, and those with reductions."""
