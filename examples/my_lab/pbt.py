"""Population-based training (Jaderberg et al. 2017) of the learning rate. The roster is the population.

Its agents need equal networks: python -m grouplearn --config-dir examples/my_lab callback=pbt roster=a32_a32_a32_a32
"""

from collections import defaultdict

import grouplearn
from grouplearn.training.callbacks import CallbackContext


class PopulationBasedTraining(grouplearn.Callback):
    """After `every` evaluations, the worst agent copies the best one's weights, and its learning rate × 0.8 or 1.25."""

    def __init__(self, every: int = 5) -> None:
        self.every, self.evaluation_count = every, 0
        self.return_sums: dict[str, float] = defaultdict(float)

    def on_evaluation_end(self, context: CallbackContext) -> None:
        """Add the returns in `context.evaluations`, and exploit and explore if that is due."""
        if context.evaluations[0].final:
            return
        for evaluation in context.evaluations:
            self.return_sums[evaluation.agent] += evaluation.reward
        self.evaluation_count += 1
        if self.evaluation_count % self.every == 0:
            best = max(context.agents.values(), key=lambda agent: self.return_sums[agent.name])
            worst = min(context.agents.values(), key=lambda agent: self.return_sums[agent.name])
            if worst is not best:  # they are the same agent if all returns are equal
                worst.set_weights(best.get_weights())
                worst.set_learning_rate(best.learning_rate * context.rng.choice([0.8, 1.25]))
            self.return_sums.clear()
        for name, agent in context.agents.items():
            context.log_metric("learning_rate", agent.learning_rate, agent=name)
