widths: [16, 16]
