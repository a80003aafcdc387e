"""A whole run: start or resume, then train and evaluate in turns."""

import json
from contextlib import closing
from functools import partial
from typing import Any

import jax

from mrfpn_jax.config.derived import short_run_advice
from mrfpn_jax.console import say
from mrfpn_jax.data.augment import Augmentation
from mrfpn_jax.data.findings import Finding, grouped
from mrfpn_jax.data.loader import TrainingImages, batches
from mrfpn_jax.data.plan import Plan
from mrfpn_jax.data.records import Split
from mrfpn_jax.data.roster import write_rosters
from mrfpn_jax.devices import Devices
from mrfpn_jax.evaluation.evaluator import EVAL_FILE, Evaluator
from mrfpn_jax.files import write_json
from mrfpn_jax.models.build import build_detector
from mrfpn_jax.models.variables import initial_variables
from mrfpn_jax.profiling import profiled
from mrfpn_jax.runs import Run, Workdir
from mrfpn_jax.structures import Tree
from mrfpn_jax.training.checkpoints import Checkpoints, restore, saved_steps
from mrfpn_jax.training.compiled_step import CompiledStep
from mrfpn_jax.training.loop import run_steps
from mrfpn_jax.training.metrics_log import MetricsLog
from mrfpn_jax.training.packing import Packing
from mrfpn_jax.training.state import State, initial_state, named, packed, state_shapes
from mrfpn_jax.weights.timm import load_backbone


class Trainer:
    def __init__(
        self,
        run: Run,
        train: Split,
        evaluation: Split,
        findings: list[Finding],
        workdir: Workdir,
        devices: Devices,
    ) -> None:
        self.run, self.config, self.split = run, run.config, train
        self.findings, self.workdir, self.devices = findings, workdir, devices
        self.detector = build_detector(self.config, devices.dtype)
        self.packing = Packing(self.detector)
        self._trained_on = sum(finding.kind == "evaluated_on_training" for finding in findings)
        self.evaluator = Evaluator(
            self.detector, len(run.classes), evaluation, self.config, devices
        )

    def train(self, profile: bool) -> dict[str, Any]:
        """Returns the last evaluation."""
        config, workdir = self.config, self.workdir
        start, steps = max(saved_steps(workdir.checkpoints), default=0), config.train.steps
        if start == steps and (report := self._last_report()).get("step") == steps:
            say(f"This run is finished. Its results are in {workdir.path}")
            if profile:
                say("No step is left to profile. `eval --profile` traces its prediction.")
            return report
        self._announce(start)
        # What can fail is read before anything compiles.
        restored = self._restored_state(start) if start else None
        backbone = None if start else self._pretrained_backbone()
        data, batch_size = config.data, config.train.batch_size
        images = TrainingImages(
            self.split, data.image_size, Augmentation(data.scale_range, data.flip)
        )
        plan = Plan(self.split.upright_sizes, data.image_size, batch_size, config.seed, steps)
        draws = plan.draws(start)
        # Any two epochs' worth of draws holds a whole epoch.
        images.photos.prepare(draws[n].image for n in range(min(len(draws), 2 * len(self.split))))
        examples = images.examples(draws, data.max_objects, self.detector.scored_on == "masks")
        train_step = CompiledStep(self.detector, self.packing, config, self.devices)
        if start < steps:
            train_step.start(examples[0], plan.shapes(start))
        state = restored or self._fresh_state(backbone)
        train_step.wait()
        del restored, backbone

        # Nothing is written before this point, so a run that cannot start leaves no trace.
        self._write_run()
        log = MetricsLog(workdir.metrics_file, start, steps, batch_size)
        with (
            closing(
                Checkpoints(workdir.checkpoints, self.packing, config.train.keep_checkpoints)
            ) as checkpoints,
            batches(examples, batch_size, self.devices.shard, data.threads) as loaded,
            profiled(loaded, steps - start, workdir.profiles if profile else None) as stream,
        ):
            for stop in self._evaluation_steps(start):
                if start < stop:
                    with self.devices.reusing_memory():
                        span = range(start, stop)
                        state = run_steps(train_step, state, stream, span, config, log, checkpoints)
                report, start = self._evaluate(state, stop, checkpoints), stop
        say(f"Results are in {workdir.path}")
        return report

    def _write_run(self) -> None:
        workdir = self.workdir
        workdir.write(self.run)
        if not workdir.roster_file.exists():
            write_json(
                workdir.audit_file, {"findings": [g.as_json() for g in grouped(self.findings)]}
            )
            write_rosters(workdir.roster_file, self.split, self.evaluator.split)

    def _evaluation_steps(self, start: int) -> list[int]:
        steps, every = self.config.train.steps, self.config.eval.every
        along_the_way = (
            range(every, steps, every) if every and self.evaluator.split.labelled else ()
        )
        # A run that stopped inside an evaluation takes that one again.
        done = self._last_report().get("step")
        return [s for s in along_the_way if s > start or s == start != done] + [steps]

    def _last_report(self) -> dict[str, Any]:
        file = self.workdir.path / EVAL_FILE
        return json.loads(file.read_bytes()) if file.exists() else {}

    def _announce(self, start: int) -> None:
        train, split, evaluation = self.config.train, self.split, self.evaluator.split
        size = self.config.data.image_size
        size = size if isinstance(size, str) else "{}x{}".format(*size)
        say(f"Devices: {self.devices}")
        say(
            f"Data: {len(split):,} images of {len(split.classes)} classes in {split.name}, "
            f"at {size}; evaluating on {len(evaluation):,} in {evaluation.name}"
        )
        say(f"Backbone: {self.config.model.pretrained or 'random weights'}")
        say(
            f"Schedule: {train.steps:,} steps of {train.batch_size} images "
            f"({train.steps * train.batch_size / len(split):.3g} epochs), "
            f"{train.optimizer} at {train.learning_rate:.3g}"
        )
        for note in short_run_advice(self.config):
            say(f"Note: {note}")
        if start:
            say(f"Resuming from step {start:,}")

    def _pretrained_backbone(self) -> Tree | None:
        if not self.config.model.pretrained:
            return None
        like = {collection: tree["backbone"] for collection, tree in self.packing.shapes.items()}
        return load_backbone(self.config.model, like)

    def _fresh_state(self, backbone: Tree | None) -> State:
        model = self.packing.pack(initial_variables(self.detector, self.config.seed, backbone))
        return self.devices.replicate(initial_state(model, self.config.train))

    def _restored_state(self, step: int) -> State:
        vectors = state_shapes(self.packing, self.config.train)
        like = jax.eval_shape(partial(named, packing=self.packing), vectors)
        folder = self.workdir.checkpoints / str(step)
        parts = {
            part: None if shapes is None else restore(folder, part, shapes)
            for part, shapes in like._asdict().items()
        }
        return self.devices.replicate(packed(State(**parts), self.packing))

    def _evaluate(self, state: State, step: int, checkpoints: Checkpoints) -> dict[str, Any]:
        weights = "model" if state.ema is None else "ema"
        results, readable = self.evaluator.detect(
            self.packing.unpack(jax.device_get(getattr(state, weights)))
        )
        report = self.evaluator.score(results, readable, step, weights, self._trained_on)
        if figures := self.evaluator.headline(report):
            say(f"Step {step:,}: " + ", ".join(f"{name} {x:.3f}" for name, x in figures.items()))
            checkpoints.save_if_best(step, state, next(iter(figures.values())))
        # The report marks the evaluation as done, so the checkpoints go first.
        checkpoints.wait()
        self.evaluator.write(results, report, self.workdir.path)
        return report
