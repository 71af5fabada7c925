"""`python -m gas_gym` with frequent checkpoints, noting what each rank under torchrun does."""

import json
import os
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


def main():
    train = callbacks.CallbackRunner.train

    def first_train(self, stage, trainer, resumed, budget):
        callbacks.CallbackRunner.train, group = train, self.group
        torch.save(updated(group), f"halves-{group.rank}.pt")
        trainer.group = group
        note = {
            "pid": os.getpid(),
            "episodes": len(trainer.data.episode_ends),
            "batch": trainer.draw_block(0)[0].shape[1],
            "began": [stage, resumed.done if resumed else 0],
        }
        Path(f"rank-{group.rank}.json").write_text(json.dumps(note))
        return train(self, stage, trainer, resumed, budget)

    callbacks.CHECKPOINT_SECONDS, callbacks.CallbackRunner.train = 0.2, first_train
    cli.main()


if __name__ == "__main__":
    main()
