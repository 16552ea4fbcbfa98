# yaml-language-server: $schema=../model.schema.json
# gpt-oss-120b. Its rows are not a multiple of 128 channels.
version: 1
name: gpt-oss
hidden: 2880
num_experts: 128
top_k: 4
intermediate: 2880
