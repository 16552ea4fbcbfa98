# yaml-language-server: $schema=../model.schema.json
# GLM-4.5.
version: 1
name: glm-4.5
hidden: 5120
num_experts: 160
top_k: 8
