# The three Mario conditions in 200,000 steps each. These are not the paper's settings, at which Luigi needs millions.
- env: mario
  roster: [mario, luigi, mario_luigi]
  train.max_steps: 200000
  epsilon.decay: 0.9999
  replay.warmup: 2000
  learner.target_every: 500
  learner.update_every: 2
  learner.n_step: 5
  learner.dueling: true
  learner.loss: squared
  eval.every: 50
  eval.episodes: 30
