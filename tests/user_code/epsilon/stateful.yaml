_target_: stateful.Decay
