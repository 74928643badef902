# After `shot`: its partial-set form. Small classes are dropped, and classes need not be balanced.
model:
  pseudo_labeler:
    init_args:
      drop_up_to: 10
  loss:
    diversity: null
