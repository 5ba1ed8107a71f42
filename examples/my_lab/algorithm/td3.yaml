_target_: td3.TD3
exploration_sd: 0.1
target_sd: 0.2
target_limit: 0.5
actor_every: 2
