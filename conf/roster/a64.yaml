widths: [64]
