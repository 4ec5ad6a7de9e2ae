"""What each class is a kind of."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from bcn_keras.common.console import log, some

Lineage = tuple[str, ...]  # A class's ancestors from the broadest down, such as (family, genus).


def agreed_lineages(claims: Iterable[tuple[str, Lineage]]) -> dict[str, Lineage]:
    """Each class's fullest lineage, or the commonest where its pictures contradict each other."""
    by_class: dict[str, Counter[Lineage]] = defaultdict(Counter)
    for name, lineage in claims:
        if lineage:
            by_class[name][lineage] += 1
    agreed, disputed = {}, []
    for name, votes in by_class.items():
        agreed[name] = max(votes, key=len)
        if not all({*each} <= {*agreed[name]} for each in votes):
            [(agreed[name], _)] = votes.most_common(1)
            disputed.append(f"{name} ({' or '.join(map('/'.join, votes))})")
    if disputed:
        log.warning(
            "These classes have several parents, and keep the commonest: %s.", some(disputed)
        )
    return agreed


def grafted(lineage: Lineage, known: Iterable[Lineage]) -> Lineage:
    """`Apple` as `Fruit/Apple`, if the known classes have it there and nowhere else."""
    nodes = {each[: depth + 1] for each in known for depth in range(len(each))}
    for depth in reversed(range(len(lineage))):
        if lineage[: depth + 1] in nodes:
            break
        if len(places := [node for node in nodes if node[-1] == lineage[depth]]) == 1:
            return places[0] + lineage[depth + 1 :]
    return lineage
