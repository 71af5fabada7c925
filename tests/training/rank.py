"""`python -m gas_gym`, noting what each rank under torchrun does."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import torch

from gas_gym import GASConfig, cli
from gas_gym.data.sampling import Trajectories
from gas_gym.networks.tdr import TDR
from gas_gym.paper.tdr import TDRTrainer
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.torch_utils import seeded
from gas_gym.training import callbacks

SAVED_AT = 23


def updated(group):
    """Return Adam's mean gradients after some updates, from this rank's part of fixed batches."""
    config = GASConfig.preset("paper/antmaze-giant-stitch", tdr_width=16, batch_size=64)
    states = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)
    data = Trajectories.split(states, states, np.array([250, 500]), 0, torch.device("cpu"))
    trainer = TDRTrainer(TDR(Encoding(3), config, seeded(0)), data, config, 0)
    batches, trainer.group = list(zip(*trainer.draw_block(0), strict=True)), group
    for batch in batches[:5]:
        trainer.update(*(each.chunk(group.size)[group.rank] for each in batch))
    return [moments["exp_avg"] for moments in trainer.optimizer.state.values()]


def break_off(trainer, rank):
    """Write a checkpoint after one update of the policy, and kill rank 1 a few updates later."""
    run = trainer.run

    def until_killed():
        for checked in run():
            callbacks.CHECKPOINT_SECONDS = 0 if trainer.done == SAVED_AT else np.inf
            if trainer.done == SAVED_AT + 10 and rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            yield checked

    trainer.run = until_killed


def main():
    train, stages = callbacks.CallbackRunner.train, []

    def noted(self, stage, trainer, resumed, budget):
        trainer.group = group = self.group
        if not stages:
            torch.save(updated(group), f"halves-{group.rank}.pt")
            note = {
                "episodes": len(trainer.data.episode_ends),
                "batch": trainer.draw_block(0)[0].shape[1],
                "began": [stage, resumed.done if resumed else 0],
            }
            Path(f"rank-{group.rank}.json").write_text(json.dumps(note))
        stages.append(stage)
        if stage == "policy" and os.environ.get("BREAK_OFF"):
            break_off(trainer, group.rank)
        return train(self, stage, trainer, resumed, budget)

    callbacks.CallbackRunner.train = noted
    cli.main()


if __name__ == "__main__":
    main()
