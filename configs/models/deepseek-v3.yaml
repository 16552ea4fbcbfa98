# yaml-language-server: $schema=../model.schema.json
# DeepSeek-V3. A token's experts come from at most 4 of 8 groups.
version: 1
name: deepseek-v3
hidden: 7168
num_experts: 256
top_k: 8
intermediate: 2048
num_groups: 8
top_groups: 4
