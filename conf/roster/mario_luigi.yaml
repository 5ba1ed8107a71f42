names: [mario, luigi]
channels: [[32, 64, 64], [12, 24, 24]]
widths: [512, 160]
depth: 1
