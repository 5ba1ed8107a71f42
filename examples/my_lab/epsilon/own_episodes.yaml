_target_: ideas.by_own_episodes
scale: 0.9
