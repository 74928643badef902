# After `nrc`: its Office-31 settings. For amazon → webcam, the two counts change places.
model:
  loss:
    neighbours:
      init_args:
        neighbours: 2
        second_neighbours: 3
  optimizer:
    init_args:
      weight_decay: 0.0005
  lr_decay: false
trainer:
  max_epochs: 50
