# yaml-language-server: $schema=../model.schema.json
# Llama 4 Scout.
version: 1
name: llama-4
hidden: 5120
num_experts: 16
top_k: 1
intermediate: 8192
