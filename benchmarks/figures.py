"""How figures are gathered and printed."""

import statistics

ROUNDS = 5


def medians(**measures):
    """Each round takes every measure in turn, so that a slow spell of the machine touches all alike."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(figures[name] for figures in rounds) for name in measures}


def report(what, figure, peer=None, peer_figure=None):
    """A figure is text or a number. Beside a peer's, a number is followed by their ratio."""
    beside = f", {figure / peer_figure:.2f} times {peer} ({_shown(peer_figure)})" if peer else ""
    print(f"{what}: {_shown(figure)}{beside}", flush=True)


def _shown(figure):
    return figure if isinstance(figure, str) else f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
