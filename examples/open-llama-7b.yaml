# Instruction tuning of a base model that has no chat template, on a 24 GB A10.
# A pad token that was added to the tokenizer needs no row in the embedding: Luthier never pads.
model: openlm-research/open_llama_7b
training_file: hf://datasets/yahma/alpaca-cleaned
hyperparameters:
  max_seq_len: 2048
