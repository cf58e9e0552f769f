"""The order of the runs in a comparison, and its summary."""

from collections.abc import Collection
from statistics import median

from benchmarks.usage import Result


def alternate(names: Collection[str], round_index: int) -> list[str]:
    """Reverse every second round, which cancels broker warm-up and drift in the machine's speed."""
    return list(names)[:: -1 if round_index % 2 else 1]


def compute_median(results: list[Result]) -> Result:
    return Result(*map(median, zip(*results, strict=True)))


def compute_speedups(subject: list[Result], baseline: list[Result]) -> list[float]:
    return [second.seconds / first.seconds for first, second in zip(subject, baseline, strict=True)]


def print_ratios(ratios: dict[str, list[float]]) -> None:
    """The last line repeats the median of the first entry."""
    for label, each in ratios.items():
        print(f"{label}: {median(each):.2f} (rounds: {', '.join(f'{ratio:.2f}' for ratio in each)})")
    print(f"ratio {median(next(iter(ratios.values()))):.2f}")
