"""Tables on a mesh: the kernels of one device, with XLA's collectives between them.

spmd            runs a function on each device's share
collectives     moves arrays between the devices that read a stack and those that hold it
requests        a device's ids, by the holder of each
bags, rows      the two exchanges: pooled by the holders, or distinct rows for the reader to pool
holder, plain   the kernels, on a device's share of a stack and on rows in transit
steps           lookups and updates, from those
storage, access reads and writes rows by id, outside training
blocks          moves whole tables to and from the hosts, for checkpoints
host_batch      from each host's examples to global arrays
costs, planner  what a placement costs, and the choice of one
offload         which tables the planner keeps in host memory
"""
