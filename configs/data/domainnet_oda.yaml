# DomainNet-345, open-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 200
    source_private: 0
    target_private: 145
    order: domainnet
