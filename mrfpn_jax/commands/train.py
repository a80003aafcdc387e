"""`train`: data, run, model, state, steps, evaluations."""

import os
from typing import Any

from ml_collections import ConfigDict

from mrfpn_jax.commands.resolve import load_data, resolve_run
from mrfpn_jax.data.findings import tell
from mrfpn_jax.hosts.joining import joined
from mrfpn_jax.runs import Workdir
from mrfpn_jax.trained.opening import open_trained


def train(
    config: ConfigDict, path: str | os.PathLike[str], profile: bool, extend: bool
) -> dict[str, Any]:
    workdir = Workdir(path)
    with joined(config.train.stall_seconds) as hosts:
        with hosts.together():
            stored = workdir.read_if_started()
            data = load_data(config, workdir, stored)
            if not stored:
                tell(data.findings)

            # JAX and its libraries take seconds to import, so mistakes in the data come first.
            from mrfpn_jax.devices import Devices
            from mrfpn_jax.training.checkpoints import saved_steps
            from mrfpn_jax.training.trainer import Trainer

            devices = Devices(config.train.precision)
            devices.require_expected(config.train.devices)
            devices.require_even_shares(config.train.batch_size, config.train.accumulate)
            # A run that has a checkpoint needs the file no more.
            is_new = config.model.init_from and not saved_steps(workdir.checkpoints)
            source = open_trained(config.model.init_from) if is_new else None
            run = resolve_run(config, data, workdir, stored, extend, source)
            trainer = Trainer(run, data.train, data.eval, data.findings, workdir, devices, hosts)
        return trainer.train(profile, source)
