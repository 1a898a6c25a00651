"""The results of the races, as Markdown."""

# ruff: noqa: RUF001

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmarks.workloads import OPTIMISATIONS, ROWS, WORKLOADS, Variant


@dataclass
class Result:
    setting: str
    rates: list[float] = field(default_factory=list)  # steps per second in each round
    megabytes: float = 0


Race = dict[str | Variant, Result]


def table(header: str, rows: Iterable[Sequence[str]]) -> str:
    titles = header.split(" | ")
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows))


def _ratio(ours: Result, theirs: Result, digits: int = 1) -> str:
    """The median over the rounds, with its range."""
    ratios = [mine / other for mine, other in zip(ours.rates, theirs.rates, strict=True)]
    return f"{median(ratios):.{digits}f}× ({min(ratios):.{digits}f}–{max(ratios):.{digits}f})"


def _rate(result: Result) -> str:
    return f"{float(f'{median(result.rates):.3g}'):,.0f}"


def speed_table(races: dict[str, Race]) -> str:
    def rows() -> Iterator[list[str]]:
        for title, variant in ROWS.items():
            if not (race := races.get(variant.work)):
                continue
            ours, sb3 = race[variant], race.get("sb3")
            bare = race.get("envpool" if "envpool" in variant.flags else "gymnasium")
            if "rl_games" in race:
                other = f"rl_games: {_ratio(ours, race['rl_games'])}"
            else:
                other = _ratio(ours, race["sbx"]) if "sbx" in race else ""
            yield [
                title,
                WORKLOADS[variant.work].conditions,
                _rate(ours),
                f"{_rate(sb3)}, {sb3.setting}" if sb3 else "",
                _ratio(ours, sb3) if sb3 else "",
                other,
                f"{median(ours.rates) / median(bare.rates):.0%} on {bare.setting}" if bare else "",
                f"{ours.megabytes:.0f} MB" + (f", {ours.megabytes / sb3.megabytes:.2f}×" if sb3 else ""),
            ]

    header = "work | conditions | steps/s | SB3's | against SB3 | against SBX | of the bare simulator"
    return table(f"{header} | peak memory, and against SB3", rows())


def optimisation_table(races: dict[str, Race]) -> str:
    titles = {variant: title for title, variant in ROWS.items()}
    rows = [
        [optimisation, titles[has], _rate(race[has]), _rate(race[lacks]), _ratio(race[has], race[lacks], 2)]
        for optimisation, has, lacks in OPTIMISATIONS
        if lacks in (race := races.get(has.work, {}))
    ]
    return table("optimisation | work | steps/s with it | without | gain", rows)
