kind: win_rate
start: 0.1
floor: 0.05
window: ${setup.win_window}
threshold: 0.9
