"""From a small typed-vector language to cached machine code that runs on a pool of threads."""
