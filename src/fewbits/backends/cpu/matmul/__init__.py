"""Matrix products, in the shape of BLIS: one loop nest (`driver`) around small routines.

What varies is three ordered lists of records, in `instructions`, `decoders` and `microkernels`.
`strategy` picks one of each, and `parameters` writes the choice down for the driver.

The sizes have BLIS's names. A task computes mc x nc outputs, kc values of K at a time, and a
microkernel holds mr x nr of them in registers. The weight, `b`, has one row for each output.
"""
