widths: [64, 16, 16]
