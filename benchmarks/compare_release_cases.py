"""The conditions that `compare_release` trains. Each takes about a second, and every agent in it updates."""

SMALL = "roster=a16_a8 replay.warmup=16 learner.batch_size=8"
IMAGES = "replay.warmup=16 replay.capacity=400 learner.batch_size=4 learner.update_every=8 learner.target_every=50"
DISCRETE = f"env=gym env.max_steps=30 {SMALL}"
CONTINUOUS = f"env=gym env.id=Pendulum-v1 env.max_steps=20 {SMALL}"
MARIO = "env=mario env.skip=40 env.size=40 env.eval_noops=4 replay.warmup=8 replay.capacity=400 learner.batch_size=4"
PRIORITIZED = "replay.prioritized=true replay.beta_steps=100"

# Overrides by case name. The "paper" cases keep their papers' settings, except for sizes that are reduced for speed.
CASES = {
    "paper_solo": "roster=a16",
    "paper_group": "roster=a64_a16",
    "paper_three_agents": "roster=a64_a32_a16 selector=performance epsilon=half",
    "paper_text_protocol": "protocol=text replay.warmup=32",
    "paper_cartpole_dqn": "protocol=cs_dqn roster=a24",
    "paper_cartpole_voters": "protocol=cs_dqn sharing=class_specific roster=a24",
    "paper_lunar_lander_dqn": "env=lunar_lander env.max_steps=150",
    "paper_lunar_lander_voters": "env=lunar_lander env.max_steps=150 sharing=class_specific",
    "paper_maze_dqn": "env=maze learner.updates_per_step=2",
    "paper_maze_voters": "env=maze sharing=class_specific learner.updates_per_step=1",
    "paper_mario": f"{MARIO} learner.update_every=8",
    "private_n_step": f"{SMALL} sharing=private selector=round_robin learner.n_step=3 replay.capacity=40",
    "mixed_dueling": f"{SMALL} sharing=mixed learner.dueling=true learner.clip_norm=0.5 learner.loss=huber",
    "selective": f"{SMALL} sharing=selective sharing.window=20 epsilon=per_update",
    "prioritized": f"{SMALL} {PRIORITIZED}",
    "prioritized_mixed": f"{SMALL} {PRIORITIZED} sharing=mixed learner.n_step=2",
    "frozen_agent": f"{SMALL} selector=fixed agents.a16.frozen=true agents.a8.learner.gamma=0.5",
    "minatar": f"env=minatar env.max_steps=30 {IMAGES}",
    "atari": f"env=atari env.game=Breakout env.max_steps=20 roster=luigi {IMAGES}",
    "gym_vectors": f"{DISCRETE} env.id=Acrobot-v1 env.rescale=true",
    "gym_action_mask": f"{DISCRETE} env.id=Taxi-v4",
    "gym_tuple": f"{DISCRETE} env.id=Blackjack-v1 agents.a16.replay.warmup=2 agents.a8.replay.warmup=2",
    "gym_lunar_lander": f"{DISCRETE} env.id=LunarLander-v3",
    "sac": CONTINUOUS,
    "sac_n_step": f"{CONTINUOUS} learner.n_step=3",
    "sac_prioritized": f"{CONTINUOUS} {PRIORITIZED} sharing=selective",
    "torch_group": f"{SMALL} backend=torch learner.update_every=4",
    "torch_voters": "backend=torch env=lunar_lander env.max_steps=30 sharing=class_specific learner.update_every=20",
    "torch_prioritized": f"{SMALL} {PRIORITIZED} backend=torch learner.update_every=4 learner.dueling=true",
    "torch_minatar": f"backend=torch env=minatar env.max_steps=30 {IMAGES}",
    "torch_sac": f"{CONTINUOUS} backend=torch learner.update_every=8",
    # These plug-ins come from the older commit's examples/my_lab.
    "plugin_components": f"{SMALL} selector=fewest_steps sharing=every_nth epsilon=own_episodes",
    "plugin_network": f"{SMALL} network=tanh learner.update_every=4",
    "plugin_dqn": f"{SMALL} algorithm=munchausen backend=torch learner.update_every=4",
    "plugin_sac": f"{CONTINUOUS} algorithm=td3 backend=torch learner.update_every=8",
}
