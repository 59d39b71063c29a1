"""Builds `Classes` from a class table, by applying DataSource.ignore and DataSource.merge."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlseg.data.label_values import IGNORED
from rlseg.data.labels.classes import Classes, get_default_colour
from rlseg.data.labels.masks import MAX_CLASSES, pack_colour
from rlseg.data.labels.rasterization import UNLABELLED, normalize_class_name
from rlseg.data.labels.table_parsing import ClassEntry
from rlseg.utils.errors import check_argument, format_list, format_suggestion
from rlseg.utils.shell import quote_argument

MergeSetting = Mapping[str | None, Any]
CodeRange = tuple[int, int]  # inclusive
_MAX_CODE = 2**32


class _Rule(NamedTuple):
    """Assigns an inclusive range of codes to the class `name`, or ignores it if that is None."""

    first: int
    last: int
    name: str | None


@dataclass
class ClassMappingBuilder:
    """The classes as the data defines them, before any are merged or ignored by settings.

    Attributes:
        table: one entry for each class.
        by_colour: whether codes are packed colours rather than indices.
        ignored: the codes that belong to no class.
        threshold: for binary masks, the minimum grey level of the second class.
        transparent_code: the code of transparent pixels, or None if alpha is not read.
        ignored_names: the names of the entries of `table` that are not scored.
        synonyms: maps additional codes to the codes of entries.
    """

    table: list[ClassEntry]
    by_colour: bool = False
    ignored: set[int] = field(default_factory=set)
    threshold: int | None = None
    transparent_code: int | None = None
    ignored_names: Sequence[str] = ()
    synonyms: dict[int, int] = field(default_factory=dict)

    def get_code(self, entry: ClassEntry) -> int:
        return (entry.colour or 0) if self.by_colour else entry.value

    def parse_code_range(self, item: Any, setting: str) -> CodeRange:
        """Parses one `item` of `setting`: a class name, value, colour, or range such as '1-'."""
        name_to_code = {
            normalize_class_name(entry.name): self.get_code(entry) for entry in self.table
        }
        if isinstance(item, str) and normalize_class_name(item) in name_to_code:
            code = name_to_code[normalize_class_name(item)]
            return code, code
        if isinstance(item, str):
            bounds = re.fullmatch(r"(\d+)-(\d*)", item)
            check_argument(
                bounds,
                f"{setting}: no class is named {item}.{format_suggestion(item, name_to_code)}",
            )
            return (int(bounds[1]), int(bounds[2] or _MAX_CODE)) if bounds else (0, 0)
        is_colour = isinstance(item, tuple | list) and list(map(type, item)) == [int] * 3
        check_argument(
            is_colour if self.by_colour else isinstance(item, int),
            f"{setting}: the masks hold {'colours, as (r, g, b)' if self.by_colour else 'indices'}, "
            f"so {item!r} cannot be in them.",
        )
        code = item if isinstance(item, int) else pack_colour((item[0], item[1], item[2]))
        return code, code


def build_classes(
    builder: ClassMappingBuilder, ignore: Sequence[Any], merge: MergeSetting
) -> Classes:
    """Returns the classes of `builder`, after DataSource.ignore and DataSource.merge.

    Raises:
        UserError: if a setting is invalid, or if too few or too many classes remain.
    """
    check_argument(
        isinstance(merge, Mapping) and all(isinstance(name, str | None) for name in merge),
        f"DataSource.merge maps names to values, as in {{'cell': '1-'}}, but is {merge!r}.",
    )
    get_code = builder.get_code
    code_counts = Counter(map(get_code, builder.table))
    duplicates = [entry.name for entry in builder.table if code_counts[get_code(entry)] > 1]
    check_argument(
        not duplicates,
        f"These classes share a value or colour in the class table:{format_list(duplicates)}",
    )
    rules = _parse_rules(builder, ignore, merge)
    name_counts = Counter(entry.name for entry in builder.table)
    entries: dict[str, ClassEntry] = {}
    aliases: dict[str, str | None] = {}
    code_to_name: dict[int, str | None] = {}
    for entry in builder.table:
        table_name = entry.name if name_counts[entry.name] == 1 else f"{entry.name} ({entry.value})"
        rule = _find_rule(rules, get_code(entry))
        name = table_name if rule is None else rule.name
        code_to_name[get_code(entry)] = name
        if name is not None:
            entries.setdefault(name, entry)
        if name != table_name and not re.fullmatch(r"class -?\d+|#\w{6}", table_name):
            aliases[normalize_class_name(table_name)] = name
    unmatched = [name for name in merge if name is not None and name not in entries]
    check_argument(
        not unmatched, f"DataSource.merge: no value in the data matches {', '.join(unmatched)}."
    )
    check_argument(
        len(entries) <= MAX_CLASSES,
        f"The masks hold {len(entries):,} values, and the limit is {MAX_CLASSES} classes. Were they "
        "resized with interpolation? If they are instance IDs, set DataSource.merge = {'object': '1-'}.",
    )
    check_argument(
        len(entries) > 1,
        "The data has fewer than two classes. Check the masks, or set DataSource.table to a class table.",
    )
    name_to_label = {None: IGNORED} | {name: index for index, name in enumerate(entries)}
    codes = [get_code(entry) for entry in entries.values()]
    colours = [
        get_default_colour(index) if entry.colour is None else entry.colour
        for index, entry in enumerate(entries.values())
    ]
    ignored = {code for code in builder.ignored if _find_rule(rules, code) is None}
    merged = []
    for first, last, name in rules:
        if first == last and name is None:
            ignored.add(first)
        else:
            merged.append((first, last, name_to_label[name]))
    for synonym, code in builder.synonyms.items():
        merged.append((synonym, synonym, name_to_label[code_to_name[code]]))
    return Classes(
        list(entries),
        colours,
        codes,
        sorted(ignored - set(codes)),
        builder.by_colour,
        builder.threshold,
        builder.transparent_code,
        merged,
        {alias: name_to_label[name] for alias, name in aliases.items()},
        has_declared_colours=any(entry.colour is not None for entry in entries.values()),
    )


def map_values(table: list[ClassEntry], mapping: Mapping[int, int | None]) -> ClassMappingBuilder:
    """Returns the classes of `table`, whose masks hold the keys of `mapping` in place of its values.

    A value that `mapping` lacks is unchanged, and 255 is ignored.
    """
    targets = {**mapping, **{e.value: e.value for e in table if e.value not in mapping}}
    # A class that no mask value maps to still needs a code.
    unused_codes = (code for code in itertools.count() if code not in targets and code != 255)
    primary_codes = {target: code for code, target in reversed(targets.items())}
    entries = [
        entry._replace(
            value=primary_codes[entry.value] if entry.value in primary_codes else next(unused_codes)
        )
        for entry in table
    ]
    return ClassMappingBuilder(
        entries,
        ignored={code for code, target in ({255: None} | targets).items() if target is None},
        synonyms={
            code: primary_codes[target]
            for code, target in targets.items()
            if target is not None and primary_codes[target] != code
        },
    )


def check_numbered_names(names: Iterable[str], declared: Iterable[str]) -> None:
    """Raises a UserError if undeclared `names` differ only in a number, like instance names."""
    groups = defaultdict(list)
    for name in sorted(
        set(map(normalize_class_name, names)) - set(map(normalize_class_name, declared))
    ):
        groups[re.sub(r"[\W_]*\d+\W*$", "", name)].append(name)
    merge = {base: members for base, members in groups.items() if base and len(members) > 1}
    check_argument(
        not merge,
        f"Labels such as {', '.join(next(iter(merge.values()), [])[:3])} may number the objects of "
        "one class. If they are separate classes, list them in classes.txt. To merge them, add:\n"
        f"  --gin_param {quote_argument(f'DataSource.merge={merge!r}')}",
    )


def _parse_rules(
    builder: ClassMappingBuilder, ignore: Sequence[Any], merge: MergeSetting
) -> list[_Rule]:
    """Returns the rules in order of precedence: those that ignore come first."""
    rules = [
        _Rule(*builder.parse_code_range(item, "DataSource.ignore"), None)
        for item in (*ignore, *builder.ignored_names)
    ]
    for entry in builder.table:
        if entry.name == UNLABELLED:
            rules.append(_Rule(builder.get_code(entry), builder.get_code(entry), None))
    for name, value in merge.items():
        is_list = isinstance(value, list) or (isinstance(value, tuple) and not builder.by_colour)
        items = list(value) if is_list else [value]
        if any(entry.name == name for entry in builder.table):
            items.append(name)
        rules += [
            _Rule(*builder.parse_code_range(item, "DataSource.merge"), name) for item in items
        ]
    return rules


def _find_rule(rules: list[_Rule], code: int) -> _Rule | None:
    return next((rule for rule in rules if rule.first <= code <= rule.last), None)
