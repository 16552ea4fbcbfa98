# yaml-language-server: $schema=../model.schema.json
# Granite 3.1 1B-A400M, the model of the demo.
version: 1
name: granite-3.1-1b
hidden: 1024
num_experts: 32
top_k: 8
intermediate: 512
