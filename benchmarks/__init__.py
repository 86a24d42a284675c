"""Benchmarks of fewbits beside the fastest other libraries. Run `python -m benchmarks --help`.

Measuring and presenting are separate steps, with plain records between them:

    sections.py --> records.py (results.json) --> tables.py, page.py --> docs/
                                              --> compare.py

sections.py lists the modules that measure. gpu.py is a program of its own, and only prints.
"""
