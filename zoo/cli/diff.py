"""Compare two checkpoints: their settings, and all that they have learnt."""

import argparse
from typing import Any

from zoo.cli.options import add_json, add_statistics_of_each
from zoo.cli.output import print_json
from zoo.cli.text import Line, fields, heading, show, table, text_of

_SECTIONS = ("agent", "hyperparameters", "spaces", "progress", "attributes", "versions")
_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("A", "B"):
        parser.add_argument(name.lower(), metavar=name, help="a SOURCE, or a bare data or config.json")
    parser.add_argument("--load-best", action="store_true", help="take each run's best model instead of its last")
    add_statistics_of_each(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.checkpoint.diff import diff_checkpoints
    from zoo.pairing.choose import one_for_each
    from zoo.sources.resolve import resolve

    given = zip((args.a, args.b), one_for_each(args.statistics, 2), strict=True)
    sources = (resolve(name, load_best=args.load_best, statistics=file, to_describe=True) for name, file in given)
    difference = diff_checkpoints(*(source.read() for source in sources))
    print_json(difference) if args.json else show(_report(difference))


def _report(difference: dict[str, Any]) -> list[Line]:
    lines = [("title", f"A  {difference['a']}"), ("title", f"B  {difference['b']}")]
    for section in _SECTIONS:
        if rows := [[key, _cell(pair["a"]), "→", _cell(pair["b"])] for key, pair in difference[section].items()]:
            lines += [*heading(section.capitalize()), *table(rows, indent="  ")]
    if not any(difference[section] for section in _SECTIONS):
        lines += [("", ""), ("", "No differences in settings, spaces, progress, attributes or versions.")]
    lines += [*heading("Weights"), *_weights(difference["weights"])]
    for title, key in (("Optimizer state", "optimizers"), ("Normalisation statistics", "statistics")):
        if (part := difference[key]) and (part["unchanged"] or not part["identical"]):
            lines += [*heading(title), *_weights(part, shown=_SHOWN // 2)]
    return lines


def _cell(value: Any) -> str:
    text = "-" if value is None else text_of(value)
    return text if len(text) <= 48 else f"{text[:45]}..."


def _weights(weights: dict[str, Any] | None, shown: int = _SHOWN) -> list[Line]:
    if weights is None:
        return [("", "  not compared: a source has no weights")]
    if weights["identical"]:
        return [("", f"  identical ({weights['unchanged']} tensors)")]
    # Lone variables, such as log_ent_coef, come first, so that the layers don't crowd them out.
    changed = sorted(weights["changed"].items(), key=lambda item: ("." in item[0], -item[1]["relative_change"]))
    rows = [[name, f"{d['relative_change']:.2%} of its norm, at most {d['max_change']:.3g}"] for name, d in changed]
    shapes = [[name, f"{text_of(pair['a'])} → {text_of(pair['b'])}"] for name, pair in weights["reshaped"].items()]
    counts = f"  {len(rows)} tensors changed, {len(shapes)} changed shape, {weights['unchanged']} are the same"
    hidden = len(rows[shown:] + shapes[shown:])
    return [
        ("", counts),
        *table(shapes[:shown] + rows[:shown], indent="    "),
        *([("", f"    and {hidden} more; --json lists them all")] if hidden else []),
        *fields((f"only in {side.upper()}", _listed(weights[f"only_in_{side}"], shown)) for side in "ab"),
    ]


def _listed(names: list[str], shown: int) -> str | None:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "") or None
