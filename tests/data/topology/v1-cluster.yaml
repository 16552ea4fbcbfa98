# Version 1 with every key. Files like this are in use: it must always load, so never edit it.
version: 1
name: frozen-2x8
nodes: 2
ranks_per_node: 8
backend: nvshmem
links:
  nvlink: {bandwidth: 200 GB/s, latency: 3 us}
  rail: {bandwidth: 200 Gb/s, latency: 7 us}
kernels:
  sms: 12
  decode_sms: auto
  chunk_tokens: 8
  rail_depth: 6
  nvlink_depth: 20
  release_scope: {bypass: sys, nvlink: sys, rail: sys}
timeout: 120 s
