# Rows of up to 6,144 tokens on a 24 GB A10. MPT is configured for 2,048, but ALiBi has no last position.
model: mosaicml/mpt-7b-instruct
# Folders of JSON files. Each epoch ends with an evaluation and a checkpoint.
training_file: data/train
validation_file: data/validation
hyperparameters:
  max_seq_len: 6144
  lr_scheduler: linear
  warmup_steps: 50
