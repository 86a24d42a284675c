"""The same values in another format, layout or library: `cast`, `quantize` and their kin."""
