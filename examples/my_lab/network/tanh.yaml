_target_: ideas.tanh_network
