"""The command line: flags to one command."""

import argparse
import io
import json
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import mrfpn_jax
from mrfpn_jax.api import DATA_CONFIG
from mrfpn_jax.commands.tables import audit_table, evaluation_table, summary_table
from mrfpn_jax.config.keys import override
from mrfpn_jax.config.loading import shipped_configs
from mrfpn_jax.console import is_quiet
from mrfpn_jax.errors import DivergedError, HostLostError, Interrupted, UserError

_OVERRIDE = "--config."
_COMMANDS = """commands:
  train                   train, evaluate and save; the same command resumes (the default)
  eval                    score a checkpoint of --workdir
  inspect SOURCE          audit a data set, and write a report to --output
  score TRUTH DETECTIONS  score COCO-format results against a COCO file or any data set
  summary                 parameters and FLOPs of --config, whole and by part
  prepare SOURCE          download and prepare tfds data, such as tfds:coco/2017

--config.KEY=VALUE sets any key, as in --config.data.source=my_dataset
"""
# The arguments that only some commands take.
_OPTIONS = {
    "train": {"config", "workdir", "profile", "extend"},
    "eval": {"config", "workdir", "checkpoint", "output", "profile"},
    "inspect": {"source", "config", "output"},
    "score": {"source", "detections"},
    "summary": {"config", "workdir", "time"},
    "prepare": {"source", "archives"},
}


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = argparse.ArgumentParser(
        prog="mrfpn",
        usage="%(prog)s [COMMAND] [--config=FILE_OR_NAME] [--config.KEY=VALUE ...] [--workdir=DIR]",
        description=_COMMANDS,
        epilog="shipped configs:\n"
        + textwrap.indent(textwrap.fill(", ".join(shipped_configs())), "  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs="?", default="train", choices=_OPTIONS, help=argparse.SUPPRESS)
    add("source", nargs="?", help=argparse.SUPPRESS)
    add("detections", nargs="?", help=argparse.SUPPRESS)
    add("--config", metavar="FILE_OR_NAME", help="a config file, or the name of a shipped one")
    add("--workdir", metavar="DIR", help="a folder or gs:// path (default: runs/CONFIG_NAME)")
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--extend", action="store_true", help="train: go on with a finished run, for more steps")
    add("--checkpoint", metavar="WHICH", help="eval: last (the default), best, or a step")
    add("--output", metavar="DIR", help="eval, inspect: where to write the results")
    add("--profile", action="store_true", help="train, eval: write a trace of a few steps")
    add("--time", action="store_true", help="summary: also measure FPS and the neck's time")
    add("--archives", metavar="DIR", help="prepare: a folder of archives already downloaded")
    add("--version", action="version", version=mrfpn_jax.__version__)
    flags = dict.fromkeys(a.partition("=")[0] for a in arguments if a.startswith(_OVERRIDE))
    for flag in flags:
        add(flag, dest=flag, help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args(arguments)
    for option in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[args.command]):
        if value := getattr(args, option):
            shown = value if option in ("source", "detections") else f"--{option}"
            parser.error(f"{args.command} does not take {shown}")
    return args, {flag.removeprefix(_OVERRIDE): getattr(args, flag) for flag in flags}


def _workdir(args: argparse.Namespace) -> str:
    if not (args.workdir or args.config):
        raise UserError(
            "Give --config=FILE_OR_NAME or --workdir=RUN. To try it out: --config=quickstart"
        )
    return args.workdir or str(Path("runs", Path(args.config).stem))


def _config(args: argparse.Namespace, overrides: dict[str, str]) -> ConfigDict:
    if args.config or args.command in ("inspect", "score"):
        config = mrfpn_jax.get_config(args.config or DATA_CONFIG)
    else:
        from mrfpn_jax.runs import Workdir

        run = Workdir(_workdir(args)).read()
        config = run.requested_config() if args.command == "train" else run.config
    override(config, overrides)
    return config


def _run(args: argparse.Namespace, overrides: dict[str, str]) -> tuple[dict[str, Any], str]:
    """The command's result, and the same as text."""
    if args.command == "summary":
        report = mrfpn_jax.summary(_config(args, overrides), args.time)
        return report, summary_table(report)
    if args.command == "prepare":
        from mrfpn_jax.commands.prepare import prepare

        if not args.source or overrides.keys() - {"data.tfds_dir"}:
            raise UserError("Run it as: prepare tfds:coco/2017 [--config.data.tfds_dir=DIR]")
        folders = prepare(args.source, overrides.get("data.tfds_dir"), args.archives)
        return folders, "\n".join(
            f"{name} is ready in {folder}" for name, folder in folders.items()
        )
    if args.command == "inspect":
        if not (args.source or args.config or "data.source" in overrides):
            raise UserError("Run it as: inspect SOURCE --output=DIR")
        config = _config(args, overrides)
        report = mrfpn_jax.inspect(
            args.source or config.data.source, args.output or "inspection", config
        )
        return report, audit_table(report)
    if args.command == "score":
        if not args.detections:
            raise UserError("Run it as: score TRUTH DETECTIONS.json")
        report = mrfpn_jax.score(args.source, args.detections, _config(args, overrides))
    elif args.command == "eval":
        given = mrfpn_jax.get_config(args.config) if args.config else None
        report = mrfpn_jax.evaluate(
            _workdir(args), overrides, args.checkpoint or "last", args.output, given, args.profile
        )
    else:
        report = mrfpn_jax.train(
            _config(args, overrides), _workdir(args), args.profile, args.extend
        )
    return report, evaluation_table(report)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: that of the error, or 128 + n after signal n."""
    args, overrides = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        result, text = _run(args, overrides)
    except (UserError, DivergedError, HostLostError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
    # A class name that the terminal cannot show must not cost the result.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not is_quiet():
        print(json.dumps(result) if args.json else text)
    return 2 if result.get("usable") is False else 0


if __name__ == "__main__":
    sys.exit(main())
