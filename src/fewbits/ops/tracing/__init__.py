"""Recording a Python function of arrays as a graph, and running that as one kernel."""
