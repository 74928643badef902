# After `nrc`: its Office-Home settings.
model:
  loss:
    neighbours:
      init_args:
        neighbours: 3
        late_neighbours: 5
        second_neighbours: 2
        late_second_neighbours: 4
  optimizer:
    init_args:
      weight_decay: 0.0005
  lr_decay: false
trainer:
  max_epochs: 40
