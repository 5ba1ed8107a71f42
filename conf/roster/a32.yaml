widths: [32]
