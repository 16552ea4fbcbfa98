# yaml-language-server: $schema=../model.schema.json
# Qwen3-30B-A3B.
version: 1
name: qwen3-30b
hidden: 2048
num_experts: 128
top_k: 8
intermediate: 768
