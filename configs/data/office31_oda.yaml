# Office-31, open-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 10
    source_private: 0
    target_private: 11
    order: office31
