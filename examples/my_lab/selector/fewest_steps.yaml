_target_: ideas.fewest_steps
