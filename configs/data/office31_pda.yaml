# Office-31, partial-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 10
    source_private: 21
    target_private: 0
    order: office31
