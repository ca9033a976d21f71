"""Networks, their weight files, and fast paths for small ones.

Four modules compute gradients by hand, with the kernels in `products`. `make bench` times each against autograd.

- `pullbacks`: at a network's inputs, for attacks.
- `flat`: at a ReLU network's weights, for DDPG and the learned attacks.
- `natural`: Jacobian and Fisher products of a tanh network, for TRPO and PPO.
- `convolution`: through convolutions whose windows do not overlap.
"""
