# Among agents that act at the same time, does sharing help, and does a small agent gain from large teammates?
# Each task has all agents small, the first small and the others large, and all large.
# docs/results/multi-agent.md has the design.
- &spread
  env: pettingzoo
  env.id: mpe2.simple_spread_v4
  roster: [a8, a8_a64_a64, a64]
  sharing: [private, shared]
  learner.batch_size: 32
  train.max_steps: 30000
  eval.episodes: 100
  seed: range(5)
- {<<: *spread, env.id: mpe2.simple_reference_v3, roster: [a8, a8_a64, a64]}
- {<<: *spread, env.id: mpe2.simple_line_v2, env.kwargs.N: 3}

# For comparison: joint learning on the first task.
- {<<: *spread, roster: a64, sharing: private, mixer: [vdn, qmix]}
