# Version 1 with every key. Files like this are in use: it must always load, so never edit it.
version: 1
name: frozen-model
hidden: 7168
num_experts: 256
top_k: 8
intermediate: 2048
num_groups: 8
top_groups: 4
