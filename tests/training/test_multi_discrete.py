"""MultiDiscrete and MultiBinary actions, with one head per dimension or one voter per dimension and value."""

import numpy as np
import pytest
import torch
from conftest import PLUGINS_DIRECTORY, combine_overrides, make_trainer, train_short_run

import grouplearn

SWITCHBOARD = ["env=gym", "env.id=team_envs:Switchboard-v0", "roster=a32", "replay.warmup=50", "learner.lr=5e-3"]
SWITCHBOARD += ["epsilon.floor=1", "train.episodes=700", "eval.every=0", "eval.episodes=20"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.kwargs.start=-1", "learner.dueling=true"],
        ["env.kwargs.sizes=[[2,3],[3,2]]"],
        ["env.kwargs.sizes=[2,2,2]", "env.kwargs.binary=true"],
        ["env.kwargs.sizes=[4,4]", "env.kwargs.masks=true"],
        ["env.kwargs.sizes=[4,4]", "env.kwargs.masks=true", "sharing=class_specific"],
        ["sharing=class_specific", "mixer=vdn"],
    ],
)
def test_every_dimension_is_learned(tmp_path, overrides):
    results = train_short_run(tmp_path, *SWITCHBOARD, *overrides, config_dir=PLUGINS_DIRECTORY)
    assert results.score[0] == 1
    env = grouplearn.make_env(combine_overrides(SWITCHBOARD, overrides), PLUGINS_DIRECTORY)
    assert env.step(grouplearn.load_policy(results.run_dir[0])(*env.reset(seed=1)))[1] == 1


def test_outputs_grow_with_the_sum_of_the_dimensions(tmp_path):
    overrides = [f"env.kwargs.sizes=[{','.join(['10'] * 30)}]", "train.episodes=60", "learner.dueling=true"]
    results = train_short_run(tmp_path, *SWITCHBOARD, *overrides, config_dir=PLUGINS_DIRECTORY)
    assert results.parameters[0] == 4 * 32 + 33 * 32 + 33 * 301
    assert (grouplearn.load_episodes(tmp_path).filter(like="action_").sum(axis=1) == 30).all()
    q_values = grouplearn.load_network(results.run_dir[0])(torch.eye(3)[:1]).detach()
    assert q_values.view(30, 10).argmax(1).tolist() == grouplearn.load_policy(results.run_dir[0])(np.eye(3)[0])


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("is_dueling", [False, True])
def test_the_update_is_that_of_branching_dqn(backend, is_double, is_dueling):
    """The reference follows equations 1, 6 and 7 of Tavakoli et al. 2018, one sample and head at a time."""
    overrides = [f"backend={backend}", f"learner.double={is_double}", f"learner.dueling={is_dueling}"]
    overrides += ["learner.batch_size=9", "learner.loss=squared", "roster.depth=1"]
    (agent,) = make_trainer(*combine_overrides(SWITCHBOARD, overrides), config_dir=PLUGINS_DIRECTORY).group.agents
    (learner,), (batch,), rng = agent.learners, agent.batches, np.random.default_rng(0)
    target = {name: torch.tensor(value) for name, value in learner.get_weights().items()}
    online = {
        name: (value + 0.3 * torch.tensor(rng.normal(size=value.shape)).float()) for name, value in target.items()
    }
    learner.set_weights({name: value.numpy() for name, value in online.items()})
    batch.rows[:, : batch.layout.action_column] = rng.random((9, batch.layout.action_column))
    batch.action_columns[...], batch.next_mask[...] = rng.integers([2, 3, 4], size=(9, 3)), rng.random((9, 9)) < 0.5

    def compute_heads(weights, obs):
        hidden = (weights["dense.0.weight"] @ torch.tensor(obs) + weights["dense.0.bias"]).relu()
        outputs = weights["dense.1.weight"] @ hidden + weights["dense.1.bias"]
        return [head - head.mean() + outputs[9] if is_dueling else head for head in outputs[:9].split([2, 3, 4])]

    loss, td_errors = 0, []
    for value in online.values():
        value.requires_grad_()
    for row in range(9):
        next_heads, next_values = compute_heads(target, batch.next_obs[row]), []
        selection_heads = compute_heads(online, batch.next_obs[row]) if is_double else next_heads
        for values, selection, mask in zip(
            next_heads, selection_heads, np.split(batch.next_mask[row], [2, 5]), strict=True
        ):
            legal_actions = np.flatnonzero(mask).tolist() or range(len(mask))
            next_values.append(values[max(legal_actions, key=selection.tolist().__getitem__)])
        td_target = float(batch.reward[row] + batch.discount[row] * np.mean(next_values))
        heads = zip(compute_heads(online, batch.obs[row]), batch.action_columns[row], strict=True)
        errors = torch.stack([td_target - values[int(action)] for values, action in heads])
        loss += float(batch.weight[row]) * errors.square().mean() / 9
        td_errors.append(errors.mean().item())
    gradients = torch.autograd.grad(loss, list(online.values()))

    learner.update_networks(batch)
    np.testing.assert_allclose(learner.get_td_errors(), td_errors, atol=1e-5)
    assert learner.pop_metrics()[1] == pytest.approx(loss.item(), rel=1e-5)
    for name, gradient in zip(online, gradients, strict=True):  # Adam's first moment is 0.1 × the first gradient
        np.testing.assert_allclose(10 * learner.state()["momentum"][name], gradient, atol=1e-5)


def test_an_algorithm_for_discrete_actions_is_refused():
    with pytest.raises(grouplearn.UsageError, match="algorithm=qr_dqn selects one Discrete action"):
        grouplearn.plan([*SWITCHBOARD, "algorithm=qr_dqn"], PLUGINS_DIRECTORY)
