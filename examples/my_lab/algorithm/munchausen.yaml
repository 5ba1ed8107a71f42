_target_: munchausen.Munchausen
alpha: 0.9
tau: 0.03
