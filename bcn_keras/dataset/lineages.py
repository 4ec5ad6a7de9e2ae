"""The classes' lineages: the broader groups, such as genus and family, that each belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from bcn_keras.common.console import log, some

Lineage = tuple[str, ...]  # A class's ancestors from the broadest down, such as (family, genus).


def agreed_lineages(claims: Iterable[tuple[str, Lineage]]) -> dict[str, Lineage]:
    """Settles one lineage for each class, given each picture's (class name, lineage).

    A class gets its fullest lineage, or the commonest where its pictures contradict each other.
    """
    votes_by_class: dict[str, Counter[Lineage]] = defaultdict(Counter)
    for name, lineage in claims:
        if lineage:
            votes_by_class[name][lineage] += 1
    agreed = {}
    disputed = []
    for name, votes in votes_by_class.items():
        fullest = max(votes, key=len)
        if all(set(lineage) <= set(fullest) for lineage in votes):
            agreed[name] = fullest
        else:
            agreed[name] = votes.most_common(1)[0][0]
            alternatives = " or ".join("/".join(lineage) for lineage in votes)
            disputed.append(f"{name} ({alternatives})")
    if disputed:
        log.warning(
            "These classes have several parents, and keep the commonest: %s.", some(disputed)
        )
    return agreed


def grafted(lineage: Lineage, known: Iterable[Lineage]) -> Lineage:
    """Attaches a lineage to the tree of the `known` ones, at its narrowest ancestor that fits.

    `Apple` becomes `Fruit/Apple`, if the tree has it there and nowhere else.
    """
    nodes = {branch[: depth + 1] for branch in known for depth in range(len(branch))}
    for depth in reversed(range(len(lineage))):
        if lineage[: depth + 1] in nodes:
            break
        namesakes = [node for node in nodes if node[-1] == lineage[depth]]
        if len(namesakes) == 1:
            return namesakes[0] + lineage[depth + 1 :]
    return lineage
