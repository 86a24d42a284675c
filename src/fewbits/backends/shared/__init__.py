"""Arithmetic on lanes of numbers, written once for the CPU's vectors and the GPU's tiles.

It has the codecs, the scale rules, the elementwise functions and the optimizers' steps. That both
back ends run the same functions is why their bits agree.
"""
