kind: selective
top: 0.1
window: 1500
