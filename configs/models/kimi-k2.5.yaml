# yaml-language-server: $schema=../model.schema.json
# Kimi K2.5.
version: 1
name: kimi-k2.5
hidden: 7168
num_experts: 384
top_k: 8
