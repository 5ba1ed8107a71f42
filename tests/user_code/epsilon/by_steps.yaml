_target_: edge_cases.decay_by_steps
scale: 1.0
