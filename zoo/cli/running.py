"""What `zoo train` and `zoo resume` share: their flags, and their report."""

import argparse
from dataclasses import fields
from typing import Any

from zoo.cli.options import add_device, add_env, add_hyperparams, add_json, add_trust, whole_number
from zoo.cli.output import print_json, print_text
from zoo.recipes.checks import VEC_ENVS
from zoo.training.options import Options, Request


def add_run_arguments(parser: argparse.ArgumentParser, steps_help: str) -> None:
    add_env(parser)
    parser.add_argument("-n", "--n-timesteps", type=whole_number, metavar="N", help=steps_help)
    parser.add_argument("--seed", type=whole_number, help="default: a random one, which is recorded")
    add_hyperparams(parser)
    add_trust(parser)
    add_json(parser)

    how = parser.add_argument_group("speed").add_argument
    how("--engine", type=str.lower, choices=("auto", "fast", "sb3"), help="default: fast wherever it applies")
    how("--vec-env", type=str.lower, choices=VEC_ENVS, help="how the envs run (default: dummy)")
    how("--num-threads", type=whole_number, metavar="N", help="default: what suits the engine and the network")
    add_device(parser)

    keep = parser.add_argument_group("what is kept").add_argument
    steps: dict[str, Any] = {"type": whole_number, "metavar": "STEPS"}
    keep("-f", "--log-folder", default="logs", metavar="DIR", help="where run folders go (default: logs)")
    keep("--eval-freq", **steps, help="default: a tenth of the run; -1 for never")
    keep("--eval-episodes", type=whole_number, metavar="N", help="default: 10")
    keep("--save-freq", **steps, help="keep a checkpoint, and write a resume point, this often")
    keep("--video-freq", **steps, help="record a GIF this often")
    keep("--save-replay-buffer", action="store_true", default=None, help="also write SB3's replay_buffer.pkl")
    keep("-tb", "--tensorboard-log", metavar="DIR", help="write TensorBoard logs there")
    keep("--push-to", metavar="REPO_ID", help="upload resume points as training goes, and the agent at the end")
    keep("--private", action="store_true", help="make that repo private")


def run_and_report(args: argparse.Namespace) -> None:
    request, options = _from_flags(Request, args), _from_flags(Options, args)
    from zoo.api import execute

    result = execute(request, options)
    if args.json:
        print_json(result)
        return
    print_text(f"Trained to step {result['num_timesteps']:,} in {result['seconds']:,.0f} s: {result['checkpoint']}")
    if result["evaluation"]:
        print_text(f"Last evaluation: {describe_score(result['evaluation'])}")
    if result.get("push"):
        print_text(f"Pushed to {args.push_to}")


def _from_flags(kind: Any, args: argparse.Namespace) -> Any:
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind) if field.name in args})


def describe_score(score: dict[str, Any]) -> str:
    success = "" if score["success_rate"] is None else f", {score['success_rate']:.0%} success"
    episodes = f"{score['episodes']} episode{'s' * (score['episodes'] != 1)}"
    return f"reward {score['mean_reward']:,.2f} +/- {score['std_reward']:,.2f} over {episodes}{success}"
