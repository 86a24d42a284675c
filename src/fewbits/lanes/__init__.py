"""Arithmetic that acts lane by lane, written once for CPU vectors and GPU tiles."""
