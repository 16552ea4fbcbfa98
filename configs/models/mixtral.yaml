# yaml-language-server: $schema=../model.schema.json
# Mixtral 8x7B.
version: 1
name: mixtral
hidden: 4096
num_experts: 8
top_k: 2
intermediate: 14336
