# QLoRA on a 16 GB T4, going on from step 300 of a run that was made on another machine.
# In a host with two cards, choose one: luthier train phi-3-mini-qlora.yaml --output run --device cuda:1
# The same job takes Unsloth's copy in Mistral's shape, unsloth/Phi-3-mini-4k-instruct-bnb-4bit. Name the one that
# the checkpoint was trained on: an adapter for one shape does not fit the other.
model: microsoft/Phi-3-mini-4k-instruct
training_file: hf://datasets/yahma/alpaca-cleaned
# A checkpoint folder of Luthier's or of a Hugging Face Trainer's. Leave it out to start at step 1.
resume_from: checkpoint-300
quantization: nf4
lora: {r: 16, alpha: 64}
hyperparameters:
  n_epochs: 1
  optimizer: adamw_8bit
  lr_scheduler: cosine
  max_seq_len: 4096
data:
  # Raw text: no chat template, and every token carries loss.
  columns:
    text: |-
      ### Instruction:
      {{ instruction }}

      ### Input:
      {{ input }}

      ### Response:
      {{ output }}
