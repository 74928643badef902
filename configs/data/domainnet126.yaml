# DomainNet-126, closed-set: keeps these classes of a DomainNet folder, with all their images.
# The published lists name fewer (24,147 of 24,582 sketches): to match the literature, give a list.
data:
  split:
    shared: 126
    order: domainnet126
