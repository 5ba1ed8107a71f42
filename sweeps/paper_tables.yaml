# The papers' tasks that take minutes: CartPole and the maze.
- include: two_agent
- include: three_agent
- include: cs_dqn_cartpole
- {env: maze, env.layout: [7x7, 8x8], roster: cells, sharing: [shared, class_specific]}
