"""Lists models, filtered by name, task and padding, and sorted by a score."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from pcp_core.catalog.references import open_model_index
from pcp_core.errors import PcpError, format_suggestion
from pcp_core.models import registry
from pcp_core.models.cards import get_card_registry
from pcp_core.models.manifest import read_manifest
from pcp_core.models.sharing.cache import is_model_url
from pcp_core.models.versions import VersionIndex
from pcp_core.recipes.schema import get_task_registry
from pcp_core.reporting.progress import select_scalar_scores


@dataclass(frozen=True)
class ModelListing:
    name: str
    origin: str
    summary: str
    task: str | None = None
    padding: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    """The scalar scores, keyed by `SET.METRIC`."""

    def find_score_key(self, name: str) -> str | None:
        """Return the key of `SET.METRIC`, or of `METRIC` on the test set or else another set."""
        keys = [key for key in self.scores if name in (key, key.rpartition(".")[2])]
        ranks = {f"test.{name}": 0, f"validation.{name}": 2}
        return min(keys, key=lambda key: ranks.get(key, 1), default=None)


def list_models(
    pattern: str | None = None,
    *,
    task: str | None = None,
    padding: str | None = None,
    sort: str | None = None,
) -> list[ModelListing]:
    """Return the models that match the wildcard `pattern`, or the versions at the URL `pattern`.

    Without a `pattern`, timm's models are omitted.
    """
    if pattern is not None and is_model_url(pattern):
        rows = list(_iterate_versions(open_model_index(pattern)[0], "pushed"))
    else:
        models = map(registry.LocalModel, registry.list_names())
        rows = [row for model in models for row in _iterate_versions(model, "yours")]
        rows += _iterate_cards()
        if pattern is not None:
            rows = [row for row in (*rows, *_iterate_timm()) if _matches_name(row, pattern)]
    if task is not None:
        if not any(row.task == task for row in rows):
            get_task_registry().get_item(task)  # reports a misspelled name
        rows = [row for row in rows if row.task == task]
    if padding is not None:
        rows = [row for row in rows if any(_matches_padding(p, padding) for p in row.padding)]
    return rows if sort is None else _sort_rows(rows, sort)


def _iterate_versions(model: VersionIndex, origin: str) -> Iterator[ModelListing]:
    all_aliases = model.read_aliases()
    for version in model.list_versions():
        aliases = [alias for alias, target in all_aliases.items() if target == version]
        row = ModelListing(f"{model}@{version}", origin, "", aliases=aliases)
        try:
            entry = model.read_entry(version)
            task = entry.task
            if entry.format == 1 and isinstance(model, registry.LocalModel):
                task = (read_manifest(model.directory / version).task or {}).get("name")
        except PcpError as error:
            yield replace(row, summary=str(error))
            continue
        parts = [
            entry.description.strip().partition("\n")[0].rstrip("."),
            ", ".join(entry.padding) or "original padding",
            f"added {entry.added:%Y-%m-%d}",
        ]
        scores = {
            f"{set_name}.{metric}": value
            for set_name, values in (entry.scores or {}).items()
            for metric, value in select_scalar_scores(values).items()
            if math.isfinite(value)
        }
        summary = "; ".join(filter(None, parts))
        yield replace(row, summary=summary, task=task, padding=entry.padding, scores=scores)


def _iterate_cards() -> Iterator[ModelListing]:
    for name, registrations in get_card_registry().registrations.items():
        for card, package in registrations:
            yield ModelListing(name, package, card.summary, card.task)
            for tag, weights in card.weights.items():
                padding = []
                with suppress(PcpError):  # loading the model reports the error
                    if weights.saved:
                        padding = read_manifest(card.directory / weights.saved).list_strategies()
                yield ModelListing(f"{name}.{tag}", package, weights.summary, card.task, padding)


def _iterate_timm() -> Iterator[ModelListing]:
    import timm

    for summary, names in (("", timm.list_models()), ("pretrained", timm.list_pretrained())):
        yield from (ModelListing(name, "timm", summary, "classification") for name in names)


def _matches_name(row: ModelListing, pattern: str) -> bool:
    name = row.name.partition("@")[0]
    candidates = [row.name, name, *(f"{name}@{alias}" for alias in row.aliases)]
    return any(fnmatchcase(candidate, pattern) for candidate in candidates)


def _matches_padding(stored: str, expected: str) -> bool:
    """Return whether `stored` has the strategies of `expected` in order, with its options."""

    def parse_strategies(text: str) -> list[list[str]]:
        return [part.split(":") for part in re.split(r"[/+](?=[a-z])", text.lower())]

    remaining = iter(parse_strategies(stored))
    return all(
        any(actual[0] == name and set(options) <= set(actual) for actual in remaining)
        for name, *options in parse_strategies(expected)
    )


def _sort_rows(rows: list[ModelListing], name: str) -> list[ModelListing]:
    """Return `rows` with the best score first, and those without the score last."""
    keys = [row.find_score_key(name) for row in rows]
    if rows and not any(keys):
        metrics = sorted({key.rpartition(".")[2] for row in rows for key in row.scores})
        raise PcpError(
            f"No listed model has the score '{name}'.{format_suggestion(name, metrics)} "
            f"Available: {', '.join(metrics) or 'none'}."
        )
    metric, tasks = name.rpartition(".")[2], get_task_registry().registrations
    directions = {
        task.metrics.get(metric) for row in rows for task, _ in tasks.get(row.task or "", ())
    }
    sign = 1 if "lower" in directions else -1
    ranks = [
        sign * row.scores[key] if key else math.inf for row, key in zip(rows, keys, strict=True)
    ]
    return [row for _, row in sorted(zip(ranks, rows, strict=True), key=lambda pair: pair[0])]
