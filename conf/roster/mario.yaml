names: [mario]
channels: [[32, 64, 64]]
widths: [512]
depth: 1
