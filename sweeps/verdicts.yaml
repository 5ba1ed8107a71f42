# Enough seeds to test each of the papers' claims that a CPU can run.
# docs/results/replication.md has the power calculation.
# The seed counts were fixed before training, and no other result uses seeds from 10,000 up.
- {roster: [a16, a64_a16, a64_a16_a16], seed: "range(10000,10950)"}
- {roster: a64_a16, selector: performance, seed: "range(10000,10600)"}
- {roster: a64, seed: "range(10000,10200)"}
- {roster: [a16, a64_a16], train.episodes: null, train.max_steps: 12000, seed: "range(10000,10300)"}

- protocol: cs_dqn
  sharing: [shared, class_specific]
  learner.double: [false, true]
  seed: range(10000,10080)
- {env: maze, env.layout: 7x7, sharing: [shared, class_specific], seed: "range(10000,10046)"}
- {env: maze, env.layout: 8x8, sharing: [shared, class_specific], seed: "range(10000,10030)"}
- {env: lunar_lander, sharing: [shared, class_specific], seed: "range(10000,10017)"}
