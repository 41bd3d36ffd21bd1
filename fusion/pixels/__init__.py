"""Fusing a convolutional network without knowing its family, by deferring operators until a convolution needs them.

The network's own code runs, caches and all. A bias, norm, activation, upsampling, padding or join of frames returns a
`Deferred` tensor at once, and the next convolution computes all of them in one pixel pass. A causal cache is thus only
a reference. Any other operator gets real tensors, and what deferred work will read is copied before a write.

1. `deferred` has those tensors: for each frame, its place in memory (`frames`) and what is still to be done (`recipe`).
2. `arithmetic`, `geometry` and `convolution` have a rule for each operator that is known, and `mode` applies them.
3. `fuser` first runs each kind of call on a small `sample`, beside the network itself, to which it falls back.
"""
