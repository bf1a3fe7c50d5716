"""Results are printed as Markdown, as the docs hold them."""

from collections.abc import Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    print("", title, "", lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", flush=True)


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if part else "0"
