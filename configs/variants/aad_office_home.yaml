# After `aad`: its Office-Home settings.
model:
  loss:
    neighbours:
      init_args:
        neighbours: 3
        late_neighbours: 2
    dispersion:
      init_args:
        decay: 0.0
  optimizer:
    init_args:
      weight_decay: 0.0005
  lr_decay: false
trainer:
  max_epochs: 40
