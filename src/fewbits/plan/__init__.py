"""What lies between a public function and a back end.

A checked call (`calls`, `graph`) goes to `dispatch`, which picks a kernel. The kernel turns it into
a `Plan`: a list of `launches`. `walk`, `boxes` and `orientation` put a call's axes in a good order,
for any back end.
"""
