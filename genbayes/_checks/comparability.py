"""Whether the losses of several fits can be compared, and what to do if they are not."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from genbayes._checks.record import Posterior
from genbayes._scoring.rules.forms import Form

# The same weight or limit, reached by other arithmetic or in single precision, agrees this well.
_ROUNDING = 1e-6
_HELD_OUT = "score the output of fit.predict on held-out data with a common loss"
_SAME_ROWS = f"Fit both with one loss to the same rows, or {_HELD_OUT}."


class _Scoring(NamedTuple):
    """What one data site scores, and how. `observations` is a digest."""

    label: str
    observations: bytes
    weights: np.ndarray
    forms: tuple[Form, ...]
    settings: bytes


def _digest(*arrays: Any) -> bytes:
    # Adding 0 makes one number of 0 and −0.
    return hashlib.sha256(b"".join((np.asarray(x, float) + 0.0).tobytes() for x in arrays)).digest()


def _scorings(posterior: Posterior) -> list[_Scoring]:
    """The data sites, in an order that does not depend on their names."""
    target, z = posterior.problem.target, posterior.draws.flat[0]
    scorings = (target.entry("scoring", point) for point in (z, z + 1))
    sites = []
    for site, (values, _, _), (weights, forms, settings), (*_, moved) in zip(
        target.sites, target.entry("observed", z), *scorings, strict=True
    ):
        # What moves with the parameters is a part of the model, which may differ between fits.
        fixed = [x for x, other in zip(settings, moved, strict=True) if np.array_equal(x, other)]
        observations = _digest(np.nan_to_num(values))
        sites.append(_Scoring(site.label, observations, weights, forms, _digest(*fixed)))
    return sorted(sites, key=lambda site: (site.label, site.observations, site.weights.sum()))


def _rows(posterior: Posterior) -> tuple[str, bytes]:
    """A description and a digest that agree if two fits count and group their rows alike."""
    design = posterior.problem.design
    sums, _ = design.contributions(np.cos(np.arange(len(design.counts)))[:, None])
    return str(design), _digest(design.counts, sums)


def _agree(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Whether two arrays are equal, where a value for a whole vector stands for each entry."""
    if first is None or second is None:
        return first is second
    short, long = sorted([first, second], key=np.size)
    if long.size % short.size:
        return False
    return np.allclose(long.reshape(short.size, -1), short.reshape(-1, 1), _ROUNDING, 0)


def _is_same_form(first: Form, second: Form) -> bool:
    has_same_limits = _agree(first.lower, second.lower) and _agree(first.upper, second.upper)
    return first.space == second.space and has_same_limits


def _describe(form: Form) -> str:
    def limit(word: str, values: np.ndarray | None) -> str:
        if values is None or np.isinf(values).all():
            return ""
        is_one = values.min() == values.max()
        return f" {word} {values.max():g}" if is_one else f" {word} a limit that varies"

    return form.space + limit("from", form.lower) + limit("up to", form.upper)


def _common_weight(forms: list[Form]) -> str:
    """Advice on a weight for `Hyvarinen` that vanishes where the narrowest support ends."""
    lowers = [np.asarray(form.lower) for form in forms]
    uppers = [np.asarray(form.upper) for form in forms]
    if any(np.min(limit) != np.max(limit) for limit in lowers + uppers):
        return (
            "Give them all one weight, gb.rules.Hyvarinen(weight=h), where h(x) is 0 at every "
            "limit of their supports and positive between them. It is the same function for all "
            "rows, so if a limit varies by row, make it 0 beyond the innermost one, as in "
            "jnp.maximum(x - lower.max(), 0) ** 2."
        )
    lower, upper = float(max(map(np.max, lowers))), float(min(map(np.min, uppers)))
    gaps = [f"(x - {lower})" if lower else "x"] * (lower > -np.inf)
    gaps += [f"({upper} - x)"] * (upper < np.inf)
    root = gaps[0] if len(gaps) == 1 else f"({' * '.join(gaps)})"
    return (
        "Give them all one weight: in place of Hyvarinen(), fit each with "
        f"gb.rules.Hyvarinen(weight=lambda x: {root.replace('- -', '+ ')} ** 2)."
    )


def _cure(forms: list[Form]) -> str:
    """Advice on making one rule take the same form in each of several fits."""
    if all(form.rule == "Hyvarinen" and form.lower is not None for form in forms):
        return _common_weight(forms)
    return f"Give the models one support, or {_HELD_OUT}."


def _difference(first: list[_Scoring], second: list[_Scoring]) -> str | None:
    """What the sites of two fits differ in, apart from the forms of their rules."""
    labels = [[site.label for site in sites] for sites in (first, second)]
    if labels[0] != labels[1]:
        return f"losses differ: {labels[0]} and {labels[1]}. {_SAME_ROWS}"
    if [site.settings for site in first] != [site.settings for site in second]:
        return f"losses differ in the values that they close over. {_SAME_ROWS}"
    if [site.observations for site in first] != [site.observations for site in second]:
        return f"observations differ. {_SAME_ROWS}"
    if not all(_agree(a.weights, b.weights) for a, b in zip(first, second, strict=True)):
        return (
            "weights or masks differ. Give both the same, by weight= or by handlers.scale. If a "
            "scale is the discount of a power prior, leave that site out of data_sites=[...]."
        )
    return None


def require_comparable(posteriors: Mapping[str, Posterior]) -> None:
    """Refuse fits unless they apply the same score, with the same weights, to the same rows."""
    scorings = {name: _scorings(posterior) for name, posterior in posteriors.items()}
    first, *others = posteriors

    def refusal(other: str, reason: str) -> ValueError:
        return ValueError(
            f"The losses of {first!r} and {other!r} are not comparable, because their {reason}"
        )

    for other in others:
        if reason := _difference(scorings[first], scorings[other]):
            raise refusal(other, reason)
        if _rows(posteriors[first]) != _rows(posteriors[other]):
            raise refusal(other, f"rows, masks, counts or dependence differ. {_SAME_ROWS}")
    by_fit = ([form for site in sites for form in site.forms] for sites in scorings.values())
    for own, *theirs in zip(*by_fit, strict=False):
        for other, form in zip(others, theirs, strict=True):
            if not _is_same_form(own, form):
                raise refusal(
                    other,
                    f"supports differ, and the rule {own.rule} takes its form from the support: "
                    f"it scores {_describe(own)} in one, and {_describe(form)} in the other. "
                    + _cure([own, *theirs]),
                )
