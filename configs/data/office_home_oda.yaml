# Office-Home, open-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 25
    source_private: 0
    target_private: 40
    order: office_home
