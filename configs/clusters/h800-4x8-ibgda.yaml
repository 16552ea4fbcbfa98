# yaml-language-server: $schema=../cluster.schema.json
# A legacy cluster: four nodes of 8 H800, whose kernels post to the NICs themselves.
# Bandwidths are nominal, for one rank in one direction. Latencies are estimates.
version: 1
name: h800-4x8-ibgda
nodes: 4
ranks_per_node: 8
backend: ibgda
links:
  nvlink: {bandwidth: 200 GB/s, latency: 2 us}
  rail: {bandwidth: 400 Gb/s, latency: 5 us}
kernels:
  sms: auto
  release_scope: {bypass: gpu, nvlink: sys, rail: sys}
timeout: 600 s
