# Office-Home, partial-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 25
    source_private: 40
    target_private: 0
    order: office_home
