widths: [64, 16]
