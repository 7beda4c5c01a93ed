"""Label words from a user's file and from WordNet. They are read once, before training, and stored with the model."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from fewshot.config.loading import read_mapping
from fewshot.errors import UserError, format_suggestion
from fewshot.storage import Uri

_RELATED_POINTERS = {"@", "~"}  # WordNet's pointers to hypernyms and hyponyms
_MAX_SENSES = 2  # later senses are rare and mostly irrelevant


def read_label_words(uri: Uri, names_by_label: Mapping[str, str]) -> dict[str, list[str]]:
    """Return words by label from the file at `uri`, whose keys are labels or readable names."""
    labels = {name: label for label, name in names_by_label.items() if name}
    labels |= {label: label for label in names_by_label}
    words = {}
    for key, entries in read_mapping(uri, as_typed=True).items():
        if key not in labels:
            raise UserError(f"{uri}: {key!r} is not a class. {format_suggestion(key, names_by_label)}")
        if not (
            isinstance(entries, list) and entries and all(isinstance(word, str) and word.strip() for word in entries)
        ):
            raise UserError(f"{uri}: {key!r} must be a list of words, such as [refund, money back]; got {entries!r}.")
        words[labels[key]] = [word.strip() for word in entries]
    return words


class WordNet:
    """The nouns of a WordNet database directory, in the format of its wndb(5) page."""

    def __init__(self, directory: str) -> None:
        try:
            index = (Path(directory) / "index.noun").read_text()
            self._data = (Path(directory) / "data.noun").read_bytes()
        except OSError:
            raise UserError(
                f"{directory} has no index.noun and data.noun. Set --wordnet to the database directory; "
                "Debian's wordnet-base package puts it in /usr/share/wordnet."
            ) from None
        entries = (line.split() for line in index.splitlines() if not line.startswith(" "))
        self._senses = {fields[0]: list(map(int, fields[-int(fields[2]) :])) for fields in entries}

    def _read_synset(self, offset: int) -> tuple[list[str], list[int]]:
        """Return the words of the synset at `offset`, and the offsets of its hypernyms and hyponyms."""
        fields = self._data[offset : self._data.index(b"|", offset)].decode().split()
        end = 4 + 2 * int(fields[3], 16)
        pointers = zip(fields[end + 1 :: 4], fields[end + 2 :: 4], strict=False)
        words = [word.lower().replace("_", " ") for word in fields[4:end:2]]
        return words, [int(target) for symbol, target in pointers if symbol in _RELATED_POINTERS]

    def _find_offsets(self, word: str) -> list[int]:
        return (self._senses.get(word) or self._senses.get(word.removesuffix("s"), []))[:_MAX_SENSES]

    def _iterate_related_words(self, name: str) -> Iterator[str]:
        word_offsets = (offset for word in name.split() for offset in self._find_offsets(word))
        offsets = self._find_offsets(name.replace(" ", "_")) or word_offsets
        synsets = [self._read_synset(offset) for offset in offsets]
        yield from (word for words, _ in synsets for word in words)
        yield from (word for _, neighbours in synsets for offset in neighbours for word in self._read_synset(offset)[0])

    def find_words(self, name: str, count: int) -> list[str]:
        """Return the words of `name`, followed by synonyms, hypernyms and hyponyms up to a total of `count`."""
        words = dict.fromkeys([*name.split(), *self._iterate_related_words(name.lower())])
        return list(words)[: max(count, len(name.split()))]
