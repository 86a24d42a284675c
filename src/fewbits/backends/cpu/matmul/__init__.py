"""Matrix products: one loop nest (`driver`) around small routines, each tied to one format."""
