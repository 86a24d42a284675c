"""Attention: tiles of many queries, the gradients, and a few queries on a long sequence."""
