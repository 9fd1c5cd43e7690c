# StarCoder from a local folder, with its frozen weights in 8 bits, on a 48 GB Quadro RTX 8000.
model: ./starcoder
training_file: data/*.parquet
quantization: int8
hyperparameters:
  n_epochs: 1
  learning_rate: 1.0e-4
  max_seq_len: 8192
data:
  columns: {text: "{{ content }}"}
  # The source files are joined, and cut into blocks of max_seq_len tokens.
  concatenate: true
# The checkpoint with the lowest validation loss is kept, besides the newest.
evaluation: {holdout: 0.01, every_steps: 100}
checkpoint: {every_steps: 100, keep: 1}
