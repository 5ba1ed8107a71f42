widths: [16]
