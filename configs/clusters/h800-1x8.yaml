# yaml-language-server: $schema=../cluster.schema.json
# One node of 8 H800, whose NVLink is slower than the H100's.
# Bandwidths are nominal, for one rank in one direction. Latencies are estimates.
version: 1
name: h800-1x8
nodes: 1
ranks_per_node: 8
backend: auto
links:
  nvlink: {bandwidth: 200 GB/s, latency: 2 us}
kernels:
  sms: auto
  release_scope: {bypass: gpu, nvlink: sys, rail: sys}
timeout: 600 s
