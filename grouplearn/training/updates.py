"""The gradient updates that one learner runs after an environment step."""

from collections.abc import Callable
from functools import partial

from grouplearn.learners.base import FusingLearner, Learner
from grouplearn.replay.batch import Batch
from grouplearn.replay.frame_store import FrameStore
from grouplearn.replay.samplers import Sampler
from grouplearn.settings import LearnerSettings


def run_updates(
    learner: Learner, sampler: Sampler, batch: Batch, frames: FrameStore | None, update_count: int, tau: float
) -> None:
    """Run `update_count` gradient updates of `learner`, each on a minibatch that `sampler` writes into `batch`.

    `frames` holds the image observations, if any. Unless `tau` is 0, a Polyak update follows each gradient update.
    """
    for _ in range(update_count):
        sampler.sample(batch.rows)
        if frames:
            frames.attach_frames(batch)
        learner.update_networks(batch)
        if sampler.feedback:
            sampler.feedback(learner.get_td_errors())
        if tau:
            learner.sync_target(tau)


def build_update_function(
    learner: Learner, sampler: Sampler, batch: Batch, frames: FrameStore | None, settings: LearnerSettings
) -> Callable[[], None]:
    """Return `run_updates` bound to `learner`, `sampler`, `batch` and `frames`, or a compiled equivalent.

    `settings` provides the update count and the Polyak coefficient.
    """
    update_count, tau = settings.updates_per_step, settings.tau if settings.target == "polyak" else 0.0
    fused = learner.fuse_updates(sampler, batch, update_count, tau) if isinstance(learner, FusingLearner) else None
    return fused or partial(run_updates, learner, sampler, batch, frames, update_count, tau)
