widths: [24]
