"""The learners' CUDA graphs, with a fake driver that replays recorded CPU operations on the recorded tensors.

As on a GPU, a replay runs no Python, so it shows a tensor that was replaced, a frozen branch or a wait for the device.
"""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import PLUGINS_DIRECTORY, combine_overrides, compose_run_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grouplearn.learners.factory import DevicePlacement
from grouplearn.learners.torch.dqn import TorchDQN
from grouplearn.learners.torch.executor import Executor
from grouplearn.training.factory import build_trainer

SMALL = "roster=a8_a4 replay.warmup=4 learner.batch_size=4 train.episodes=9"
TEAM = "env=pettingzoo env.id=team_envs.Crowd"
CASES = {
    "dqn": "env.max_steps=6 learner.dueling=true learner.clip_norm=0.1 replay.prioritized=true sharing=selective",
    "images": "env=gym env.id=toy_plugins:BrightSide-v0 env.max_steps=6 learner.target=polyak",
    "qr_dqn, noisy": "env.max_steps=6 algorithm=qr_dqn algorithm.quantiles=3 network=noisy",
    "sac": "env=gym env.id=Pendulum-v1 env.max_steps=6",
    "multi-discrete": f"{TEAM} env.kwargs.actions=[multi,multi] learner.dueling=true",
    "qmix, messages": f"{TEAM} env.kwargs.actions=[multi,discrete] mixer=qmix communication=mean",
    "shared images": f"{TEAM} roster=a8 env.kwargs.images=true env.kwargs.masks=true mixer=vdn parameter_sharing=true",
    "voters": "env.max_steps=6 roster=a8 sharing=class_specific decision=margin mixer=vdn",
}


class FakeGraph(TorchDispatchMode):
    replay_count = 0

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation != torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for the device"
        assert torch.backends.cudnn.deterministic
        kwargs, schema = kwargs or {}, operation._schema
        values = dict(zip([argument.name for argument in schema.arguments], args, strict=False)) | kwargs
        written = [values[arg.name] for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tree_leaves(written)]
        result = operation(*args, **kwargs)
        if operation.namespace == "aten" and not operation.is_view:
            self.operations.append((operation, args, kwargs, None if written else result))
        return result

    @torch.no_grad()
    def replay(self):
        FakeGraph.replay_count += 1
        for operation, args, kwargs, recorded in self.operations:
            result = operation(*args, **kwargs)
            for output, value in zip(tree_leaves(recorded), tree_leaves(result), strict=False):
                if output is not None:
                    output.copy_(value)


@contextlib.contextmanager
def capture_graph(graph, stream):
    with torch.random.fork_rng(devices=[]), graph:
        yield
    for tensor, value in reversed(graph.overwritten):  # a capture computes nothing
        tensor.copy_(value)


def install_fake_driver(monkeypatch):
    initialize = Executor.__init__

    def initialize_with_stream(executor, *args):
        initialize(executor, *args)
        executor.stream = executor.caller_stream = SimpleNamespace(wait_stream=lambda stream: None)

    monkeypatch.setattr(Executor, "__init__", initialize_with_stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(wait_stream=lambda stream: None))
    monkeypatch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", torch.set_rng_state)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(FakeGraph, "replay_count", 0)


class StatelessAlgorithm(TorchDQN):
    def goals(self, batch, online, target, settings):
        (partner,) = self.partners.values()
        self.log_metric("reward", batch.reward.mean())
        return batch.reward + partner(batch.next_obs)[torch.arange(len(batch.action)), batch.action]


class CountingAlgorithm(TorchDQN):
    call_count = 0

    def goals(self, batch, online, target, settings):
        self.call_count += 1
        return batch.reward + (self.call_count > 8)


class BranchingAlgorithm(TorchDQN):
    def goals(self, batch, online, target, settings):
        return batch.reward + 1 if batch.action.sum() > 2 else batch.reward


class MaskingAlgorithm(TorchDQN):
    def goals(self, batch, online, target, settings):
        return batch.reward + batch.obs[batch.action == 1].sum()


class PythonRandomAlgorithm(TorchDQN):
    def goals(self, batch, online, target, settings):
        return batch.reward + (random.random() < 0.1)


class HostDataAlgorithm(TorchDQN):
    def goals(self, batch, online, target, settings):
        return batch.reward + torch.tensor([0.0, 1.0])[batch.action]


@pytest.mark.parametrize(
    "algorithm",
    [
        StatelessAlgorithm,
        CountingAlgorithm,
        BranchingAlgorithm,
        MaskingAlgorithm,
        PythonRandomAlgorithm,
        HostDataAlgorithm,
    ],
)
def test_plugin_is_graphed_only_if_a_replay_equals_a_call(algorithm, monkeypatch):
    def train_learner():
        overrides = ["env.max_steps=6", f"algorithm._target_=test_graphs.{algorithm.__name__}"]
        trainer = build_trainer(compose_run_config(*SMALL.split(), *overrides), DevicePlacement("torch", "cpu", True))
        for _ in range(4):
            trainer.run_training_episode()
        return trainer.group.agents[0].learners[0]

    expected = train_learner()
    install_fake_driver(monkeypatch)
    learner = train_learner()
    assert (("_step_optimizer",) in learner._executor._graphs) == (algorithm is StatelessAlgorithm)
    np.testing.assert_equal(learner.get_weights(), expected.get_weights())
    assert learner.pop_logged_metrics() == expected.pop_logged_metrics()


@pytest.mark.parametrize("overrides", CASES.values(), ids=CASES)
def test_graphed_training_has_the_bits_of_eager_training_also_after_a_reload(overrides, monkeypatch):
    def train_with_reload():
        config = compose_run_config(*combine_overrides(SMALL.split(), overrides.split()), config_dir=PLUGINS_DIRECTORY)
        trainer = build_trainer(config, DevicePlacement("torch", "cpu", True))
        learners = [agent.learners[0] for agent in trainer.group.agents]
        records = [trainer.run_training_episode() for _ in range(3)]
        for learner in learners:
            learner.load(learner.state())
        records += [trainer.run_training_episode() for _ in range(2)]
        return records, [{**learner.state(), "torch_rng": None, "cuda_rng": None} for learner in learners]

    expected = train_with_reload()
    install_fake_driver(monkeypatch)
    records, states = train_with_reload()
    assert FakeGraph.replay_count > (10 if "parameter_sharing=true" in overrides else 30)
    assert records == expected[0]
    np.testing.assert_equal(states, expected[1])
    assert not torch.backends.cudnn.deterministic
