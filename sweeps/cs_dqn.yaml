# The CS-DQN paper's three tasks.
- include: cs_dqn_cartpole
- include: cs_dqn_lunar_lander
- include: cs_dqn_maze
