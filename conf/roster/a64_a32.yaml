widths: [64, 32]
