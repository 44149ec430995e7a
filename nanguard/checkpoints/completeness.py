"""Tells whether a checkpoint has its weights, and all the files that the steps before it have.

Files are of one family if their paths differ only in numbers, such as the step or the rank.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from .discovery import Listing
from .series import BESIDE_WEIGHTS, METRIC, Saved

_NUMBER = re.compile(r"\d{1,18}k?")
_NONFINITE_METRIC = re.compile(r"(?<=[-_=])(nan|inf)(?![a-z])")
# A run writes these now and then, or after the save.
_BY_PRODUCT = re.compile(
    r"(?!.*(model|weights|optim|ckpt|checkpoint|state))"
    r".*(?<![a-z])(eval|val|test|pred|prediction|sample|metric|result|log|logit|best)s?(?![a-z])"
)
_SETTINGS = re.compile(r"(state|config|meta|args|hparams|tokenizer).*\.(json|ya?ml)$")
_MODEL = re.compile(r"model|weights|adapter|lora")
_EXPORT = re.compile(r"(?<![a-z])(final|best|export)")
# ZeRO-3 leaves the model's tensors empty, and keeps the weights in the optimizer's files.
_ZERO_SHARD = re.compile(r"zero_.*_optim_states")


class _Step(NamedTuple):
    saved: Saved
    families: dict[str, list[str]]
    """The labels in each."""


def has_no_weights(saved: Saved, values: Mapping[str, int]) -> bool:
    """``values`` counts those in each file that was read."""
    names = {label: PurePath(label).name.lower() for label in saved.labels}
    others = [label for label, name in names.items() if not BESIDE_WEIGHTS.match(name)]
    weights = [label for label in others if _MODEL.search(names[label])] or others
    weights += [label for label, name in names.items() if _ZERO_SHARD.search(name)]
    if not weights:
        return saved.lacks_weights
    return all(values.get(label) == 0 for label in weights)


def lacking(
    checkpoints: Sequence[Saved],
    listing: Listing,
    values: Mapping[str, int],
    skipped: Container[str],
) -> Iterator[list[str]]:
    """For each checkpoint, the files of an earlier step that it has nothing like."""
    settings = collections.defaultdict(list)
    for label in filter(_SETTINGS.search, listing.harmless):
        for folder in PurePath(label).parents:
            settings[str(folder)].append(label)
    for _, group in itertools.groupby(checkpoints, lambda saved: saved.run):
        run = list(group)
        depth = len(PurePath(run[0].run).parts)
        # A step that is one file or folder may have any name.
        tops = ({PurePath(k).parts[depth] for k in s.labels} for s in run if s.is_ordered)
        start = depth + all(len(top) == 1 for top in tops)
        steps = []
        for saved in run:
            labels = (k for k in (*saved.labels, *settings[saved.name]) if k not in skipped)
            steps.append(_Step(saved, _families(labels, depth, start)))
        yield from _lacking_in_run(steps, values, listing.unknown)


def _families(labels: Iterable[str], depth: int, start: int) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for label in labels:
        parts = PurePath(_NONFINITE_METRIC.sub("0.0", label.lower())).parts
        if not _BY_PRODUCT.match(METRIC.sub("", "/".join(parts[depth + 1 :]) or parts[-1])):
            family = _NUMBER.sub("#", METRIC.sub("", "/".join(parts[start:])))
            families.setdefault(family, []).append(label)
    return families


class _History:
    """The numbered steps so far."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self._holders: dict[str, dict[int, list[int]]] = {}
        """By family and its number of files, the places in ``steps``."""
        self._usual: dict[str, None] = {}

    def add(self, step: _Step) -> None:
        for family, labels in step.families.items():
            by_size = self._holders.setdefault(family, {})
            by_size.setdefault(len(labels), []).append(len(self.steps))
        self.steps.append(step)
        self._usual = {
            family: None
            for family in (*self._usual, *step.families)
            if family in step.families or 2 * self._count(family, 0) >= len(self.steps)
        }

    def shortfalls(self, step: _Step) -> Iterator[tuple[str, int, _Step]]:
        """Each family of which it has too few, how many steps have more, and the last of those."""
        for family in self._usual:
            own = len(step.families.get(family, ()))
            count, total = self._count(family, own), len(self.steps)
            # Old checkpoints are often stripped of their optimizer, so the last two count as well.
            is_recent = all(len(each.families.get(family, ())) > own for each in self.steps[-2:])
            if is_recent or 2 * count > total or (own and 2 * count == total):
                last = max(places[-1] for n, places in self._holders[family].items() if n > own)
                yield family, count, self.steps[last]

    def _count(self, family: str, beyond: int) -> int:
        return sum(len(places) for n, places in self._holders[family].items() if n > beyond)


def _lacking_in_run(
    steps: Sequence[_Step], values: Mapping[str, int], unknown: Container[str]
) -> Iterator[list[str]]:
    history = _History()
    exports = [_EXPORT.search(PurePath(step.saved.name).name.lower()) for step in steps]
    keeps_only_exports = all(exports)
    for step, export in zip(steps, exports, strict=True):
        saved, missing = step.saved, []
        is_numbered = saved.step is not None or saved.epoch is not None
        is_export = export is not None and not keeps_only_exports
        gains: dict[str, int] = {}
        for family, count, earlier in history.shortfalls(step) if saved.is_ordered else ():
            theirs = [values.get(label, 0) for label in earlier.families[family]]
            if family in step.families:
                own = sum(values.get(label, 0) for label in step.families[family])
            elif is_export or (count == 1 and earlier.families[family][0] in unknown):
                continue
            elif step.families and step.families.keys().isdisjoint(earlier.families):
                continue  # It is named in another way altogether.
            else:
                if earlier.saved.name not in gains:
                    gains[earlier.saved.name] = _values_in_new_families(step, earlier, values)
                own = gains[earlier.saved.name]
            # As many values may be there, in fewer shards or under another name. Shards are padded.
            if not (own and 2 * (sum(theirs) - own) < min(theirs)):
                missing += _unmatched(family, step, earlier)
        yield missing
        if is_numbered and step.families and not is_export:
            history.add(step)


def _values_in_new_families(step: _Step, earlier: _Step, values: Mapping[str, int]) -> int:
    new = step.families.keys() - earlier.families.keys()
    return sum(values.get(label, 0) for family in new for label in step.families[family])


def _unmatched(family: str, step: _Step, earlier: _Step) -> list[str]:
    """The step is the same in all of a family, so the numbers that vary tell its files apart."""
    own, theirs = step.families.get(family, []), earlier.families[family]
    # From the right, because the folder may be last/ in one and checkpoint-9/ in the other.
    numbers = {label: _NUMBER.findall(label)[::-1] for label in (*own, *theirs)}
    columns = enumerate(zip(*map(numbers.__getitem__, theirs), strict=False))
    varying = [place for place, column in columns if len(set(column)) > 1]
    keys = {k: tuple(found[p] for p in varying if p < len(found)) for k, found in numbers.items()}
    present = {keys[label] for label in own}
    return sorted(theirs, key=lambda label: keys[label] not in present)[len(own) :]
