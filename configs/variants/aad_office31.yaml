# After `aad`: its Office-31 settings.
model:
  loss:
    neighbours:
      init_args:
        neighbours: 3
    dispersion:
      init_args:
        decay: 1.0
  optimizer:
    init_args:
      weight_decay: 0.0005
  lr_decay: false
trainer:
  max_epochs: 50
