"""The CPU back end: each algorithm written once in the vector language, for every tier."""
