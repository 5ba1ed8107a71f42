# Controls for the source of Agent16's gain: five conditions, at the paper's 100 episodes and at equal step budgets.
- {roster: a16, sharing: shared, learner.updates_per_step: [1, 2], train.episodes: 100, train.max_steps: null}
- {roster: a16_a16, sharing: shared, learner.updates_per_step: 1, train.episodes: 100, train.max_steps: null}
- {roster: a64_a16, sharing: [shared, private], learner.updates_per_step: 1, train.episodes: 100, train.max_steps: null}

- {roster: a16, sharing: shared, learner.updates_per_step: [1, 2], train.episodes: null, train.max_steps: 12000}
- {roster: a16_a16, sharing: shared, learner.updates_per_step: 1, train.episodes: null, train.max_steps: 12000}
- {roster: a64_a16, sharing: [shared, private], learner.updates_per_step: 1, train.episodes: null, train.max_steps: 12000}
