"""Matrix products: a few rows, tiles for the matrix unit, and panels for the vendor."""
