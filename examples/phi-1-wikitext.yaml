# Raw text on a 16 GB T4. wikitext's blank rows are passed over and counted, and no pad token is needed.
model: microsoft/phi-1
training_file: hf://datasets/Salesforce/wikitext?subset=wikitext-2-raw-v1&split=train[:1%]
hyperparameters:
  max_seq_len: 2048
