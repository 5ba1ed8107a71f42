widths: [64, 32, 16]
