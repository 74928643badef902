# Add `--config wandb` to any command to see it in Weights & Biases.
wandb:
  images: false  # Target images are often private: thumbnails are uploaded only if this is true.
  model: false  # Whether to upload the model folder as an artifact.
