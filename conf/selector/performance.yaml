kind: performance
explore: 0.2
window: ${setup.window}
rank_by: ${setup.rank_by}
