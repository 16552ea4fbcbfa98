# yaml-language-server: $schema=../model.schema.json
# Kimi K3.
version: 1
name: kimi-k3
hidden: 3584
num_experts: 896
top_k: 16
