# yaml-language-server: $schema=../cluster.schema.json
# One GB200 NVL72 rack. Its 18 hosts share an NVLink domain, so they are one node.
# Bandwidths are nominal, for one rank in one direction. Latencies are estimates.
version: 1
name: gb200-nvl72
nodes: 1
ranks_per_node: 72
backend: auto
links:
  nvlink: {bandwidth: 900 GB/s, latency: 2 us}
kernels:
  sms: auto
  release_scope: {bypass: gpu, nvlink: sys, rail: sys}
timeout: 600 s
