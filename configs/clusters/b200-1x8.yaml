# yaml-language-server: $schema=../cluster.schema.json
# One node of 8 B200.
# Bandwidths are nominal, for one rank in one direction. Latencies are estimates.
version: 1
name: b200-1x8
nodes: 1
ranks_per_node: 8
backend: auto
links:
  nvlink: {bandwidth: 900 GB/s, latency: 2 us}
kernels:
  sms: auto
  release_scope: {bypass: gpu, nvlink: sys, rail: sys}
timeout: 600 s
