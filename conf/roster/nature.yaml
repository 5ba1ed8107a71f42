# The network of Mnih et al. (2015), after their convolutions of 32, 64 and 64 channels.
widths: [512]
depth: 1
