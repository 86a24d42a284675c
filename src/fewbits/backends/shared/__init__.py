"""Arithmetic on lanes of numbers, written once for the CPU's vectors and the GPU's tiles.

The codecs, scale rules, elementwise functions and optimizer steps live here. Both back ends trace
these same functions, which is why their bits agree.
"""
