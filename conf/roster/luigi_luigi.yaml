names: [luigi, luigi]
channels: [[12, 24, 24], [12, 24, 24]]
widths: [160, 160]
depth: 1
