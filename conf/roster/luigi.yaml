names: [luigi]
channels: [[12, 24, 24]]
widths: [160]
depth: 1
