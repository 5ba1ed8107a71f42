"""Tests of `sharing=selective` with image observations."""

import numpy as np
import pytest
from conftest import PLUGINS_DIRECTORY, make_trainer

from grouplearn.replay.batch import mask_of
from grouplearn.replay.decoding import decode_rows


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize(
    "env", ["env.id=toy_plugins:BrightSide-v0", "env.id=edge_cases:EdgeCaseMaskedActions-v0 env.kwargs.pixels=true"]
)
def test_images_with_the_largest_td_errors_are_shared(backend, env):
    overrides = f"env=gym {env} backend={backend} device=cpu roster=a8_a8 sharing=selective sharing.top=0.3"
    overrides += " selector=fixed replay.warmup=999 learner.double=false learner.target=none"
    trainer = make_trainer(*overrides.split(), config_dir=PLUGINS_DIRECTORY)
    (pipeline,), (learner,) = trainer.group.pipelines, trainer.group.agents[0].learners
    rule, transitions = pipeline.sharing_rule, []
    store = rule.store
    rule.store = lambda actor, transition: (transitions.append(transition), store(actor, transition))
    for _ in range(5):
        trainer.run_training_episode()

    td_errors = []
    for obs, action, reward, discount, next_obs in transitions:
        next_q_values, mask = learner.compute_q_values(next_obs).copy(), mask_of(next_obs)
        next_value = (next_q_values[mask > 0] if mask is not None and mask.any() else next_q_values).max()
        td_errors.append(abs(reward + discount * next_value - learner.compute_q_values(obs)[action]))
    measured = rule.state()["errors"][0, : len(transitions)]
    np.testing.assert_allclose(measured, td_errors, atol=1e-5)
    expected = [
        transition.obs
        for index, transition in enumerate(transitions)
        if (measured[: index + 1] > measured[index]).mean() < 0.3
    ]
    buffer, (frames,) = rule.memories[1], trainer.group.replay_groups[0].frames.state()["chunks"]
    assert 1 < len(expected) < len(transitions)
    np.testing.assert_equal(decode_rows(buffer.table[: buffer.size], buffer.layout, frames)["obs"][:], expected)
