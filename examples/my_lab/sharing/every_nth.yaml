_target_: ideas.EveryNth
n: 4
