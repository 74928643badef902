# Train a source model by the standard recipe. VisDA uses a rate of 0.001 and 10 epochs.
model:
  backbone: resnet50.tv_in1k
  bottleneck: 256
  lr: 0.01
  weight_decay: 0.001
  label_smoothing: 0.1
data:
  domain: source
  batch_size: 64
trainer:
  max_epochs: 50
