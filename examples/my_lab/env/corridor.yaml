_target_: ideas.Corridor
length: 6
max_steps: 100  # without a time limit, the episodes of a poor policy would never end
