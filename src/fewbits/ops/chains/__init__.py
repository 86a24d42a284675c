"""Many operations as one chain of launches on the CPU. Nothing here knows of torch.

flow.py         the operations, as a graph whose sizes may be symbols
products.py     products, as steps; attention.py and rows.py have the other kinds of step
fusion.py       which elementwise operations share a kernel
chain.py        stages, memory and addresses, for one set of sizes
"""
