# Version 1 with only what is required. It must always load, so never edit it.
nodes: 3
ranks_per_node: 4
