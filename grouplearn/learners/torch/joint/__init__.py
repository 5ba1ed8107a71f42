"""Joint learning: one loss over the networks of several simultaneous agents, or of CS-DQN's voters."""
