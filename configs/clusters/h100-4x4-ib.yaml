# yaml-language-server: $schema=../cluster.schema.json
# Four nodes of 4 H100, with one 200 Gb/s InfiniBand port for each GPU.
# Bandwidths are nominal, for one rank in one direction. Latencies are estimates.
version: 1
name: h100-4x4-ib
nodes: 4
ranks_per_node: 4
backend: auto
links:
  nvlink: {bandwidth: 450 GB/s, latency: 2 us}
  rail: {bandwidth: 200 Gb/s, latency: 5 us}
kernels:
  sms: auto
  release_scope: {bypass: gpu, nvlink: sys, rail: sys}
timeout: 600 s
