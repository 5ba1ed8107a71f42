# The network of Young and Tian (2019), after their one convolution of 16 channels.
widths: [128]
depth: 1
