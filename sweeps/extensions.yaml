# One change at a time to a64_a16 with sharing=shared, which is the first grid's first condition.
- {roster: a64_a16, sharing: [shared, private, selective, mixed], selector: random, learner.double: true}
- {roster: a64_a16, sharing: shared, selector: [round_robin, fixed], learner.double: true}
- {roster: a64_a16, sharing: shared, selector: random, learner.double: true, replay.prioritized: true, replay.beta_steps: null}
- {roster: a64_a16, sharing: shared, selector: random, learner.double: true, learner.n_step: 3}
- {roster: a64_a16, sharing: shared, selector: random, learner.double: true, learner.dueling: true}
# DQN against Double DQN, to measure overestimation bias.
- {roster: [a64, a16, a64_a16], sharing: shared, selector: random, learner.double: [true, false]}
