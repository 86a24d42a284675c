"""Plain data, which knows no array library and no kernel.

`dtypes` has the number formats, and `schemes` the ways of sharing scales among their codes.
`rounding` and `promotion` say what a result is. `packing`, `layout` and `views` say where in memory
each value lies.
"""
