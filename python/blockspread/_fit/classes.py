"""The classes that a model or a dataset has already, and those of a token classifier."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._devices.inputs import IGNORED
from .._loading import tasks
from .._loading.family import Family
from .._util.arguments import listing, suggestion
from ..errors import CheckpointError


def numbered(count: int) -> list[str]:
    """The names that transformers gives to classes that have none."""
    return [f"LABEL_{index}" for index in range(count)]


def folded(label: str) -> str:
    """What a label's spellings share: they may differ in case, width, spacing or a final period."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def saved_task(config: Mapping[str, Any]) -> str | None:
    """The task of the head that was saved with a config, if blockspread has that head."""
    try:
        return tasks.find_task(config, None)
    except CheckpointError:
        return None


@dataclass(frozen=True)
class Head:
    """The classifier that a model has for the task. A base model's has no names."""

    names: list[str] = field(default_factory=list)
    problem_type: str | None = None
    # A model that is loaded already keeps its number of classes.
    is_fixed: bool = False

    @classmethod
    def of(cls, family: Family, *, is_loaded: bool) -> "Head":
        config = family.config
        says_task = config.get("architectures") or not config.get("id2label")
        is_own = is_loaded or not says_task or saved_task(config) == family.task
        if not family.classifies or not is_own:
            return cls()
        given = config.get("id2label") or {}
        names = [given[key] for key in sorted(given, key=int)] or numbered(family.classes)
        return cls([*map(str, names)], config.get("problem_type"), is_loaded)

    @property
    def has_real_names(self) -> bool:
        return self.names != numbered(len(self.names))

    def check_takes(self, classes: Sequence[str]) -> None:
        if len(set(classes)) < len(classes):
            raise ValueError(f"label_list has a name twice: {listing(classes)}")
        if self.is_fixed and len(self.names) != len(classes):
            raise ValueError(
                f"the model has {len(self.names)} classes, but there are {len(classes)}: "
                f"{listing(classes)}. Load it with num_labels={len(classes)}, or name all of its "
                "classes with --label-list"
            )

    def rows_for(self, classes: list[str], *, renames: bool) -> list[int] | None:
        """The row of its weights that means each of these classes, or None if some class has none.

        With `renames`, the user gave the names, and wholly new names stand for the rows in order.
        """
        if len(classes) != len(self.names):
            return None
        for spelling in (str, folded):
            own, wanted = ([*map(spelling, names)] for names in (self.names, classes))
            if len(set(own)) == len(own) and set(own) == set(wanted):
                return [own.index(name) for name in wanted]
        is_renamed = renames and {*map(folded, classes)}.isdisjoint(map(folded, self.names))
        return list(range(len(classes))) if is_renamed or not self.has_real_names else None


def choose_classes(tags: set[str | int], given: list[str] | None, head: Head) -> list[str]:
    """The class names in order: `given`, else the model's if they cover the tags, else new."""
    known = head.names
    tags = tags - {IGNORED}
    named = sorted(tag for tag in tags if isinstance(tag, str))
    needed = 1 + max((tag for tag in tags if isinstance(tag, int)), default=0)
    if given is not None:
        classes = given
    elif named and len(named) < len(tags):
        numbers = sorted(map(str, tags.difference(named)))
        raise ValueError(
            f"some tags are names ({listing(named, 3)}) and some are numbers "
            f"({listing(numbers, 3)}); give the names in order with --label-list"
        )
    elif named:
        classes = known if tags <= set(known) else named
    elif needed > 100_000:
        raise ValueError(f"the tag {needed - 1} is too high for the number of a class")
    else:
        classes = known if needed <= len(known) else numbered(needed)
    head.check_takes(classes)
    return classes


def number_tags(tags: Sequence[str | int], numbers: Mapping[str, int]) -> list[int]:
    for tag in tags:
        if isinstance(tag, str) and tag not in numbers:
            raise ValueError(
                f"the tag {tag!r} is not one of {listing([*numbers])}.{suggestion(tag, numbers)}"
            )
    return [numbers[tag] if isinstance(tag, str) else tag for tag in tags]


def name_classes(config: dict[str, Any], classes: Sequence[str]) -> None:
    """Writes the names where transformers looks for them."""
    config["id2label"] = {str(number): name for number, name in enumerate(classes)}
    config["label2id"] = {name: number for number, name in enumerate(classes)}
