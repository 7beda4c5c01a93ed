"""Class names: the natural-language form of labels, which the encoder receives."""

import re
import unicodedata
from collections.abc import Sequence

from fewshot.data.labels import match_labels
from fewshot.errors import UserError, format_list
from fewshot.storage import Location
from fewshot.tables.text_files import read_lines

_CODE_PATTERN = re.compile(r"(label|lbl|class|cat|category|intent|topic|cluster|group|type|code|id) ?[\d ]*\d")
_QUOTE_PATTERN = re.compile(r"(?<!\w)'|'(?!\w)")


def get_readable_name(label: str) -> str:
    """Return `label` as lower-case words, or "" if it is only a number or a code."""
    label = unicodedata.normalize("NFC", label).replace("&", " and ").replace("\u2019", "'")
    separated = ""
    for index, char in enumerate(label):
        previous, following = label[index - 1 : index], label[index + 1 : index + 3]
        is_plural = following[:1] == "s" and not following[1:].islower()
        ends_acronym = previous.isupper() and following[:1].islower() and not is_plural  # ATMFee, but not ATMs
        if char.isupper() and (previous.islower() or ends_acronym):
            separated += " "
        separated += char if char == "'" or unicodedata.category(char)[0] in "LMN" else " "
    name = " ".join(_QUOTE_PATTERN.sub(" ", separated).lower().split())
    has_word = re.search("[a-z]{2}", name) or any(char.isalpha() and not char.isascii() for char in name)
    return name if has_word and not _CODE_PATTERN.fullmatch(name) else ""


class LabelNames:
    """The class names in `file`: a JSON object, a JSON list, or one name per line."""

    def __init__(self, file: Location, encoding: str | None = None) -> None:
        self.file = file
        with file.open_for_reading() as path:
            content = "".join(read_lines(path, str(file), encoding)).rstrip()
        is_json = file.name.lower().endswith(".json") or content.lstrip().startswith(("{", "["))
        names = file.read_json() if is_json else content.splitlines()
        self._is_list = isinstance(names, list)
        if isinstance(names, list):
            names = {str(index): name for index, name in enumerate(names)}
        elif isinstance(names, dict) and all(type(index) is int for index in names.values()):
            names = {str(index): name for name, index in names.items()}
        if not names or not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise UserError(f'{file} has no label names. Use {{"0": "name"}}, a JSON list, or one name per line.')
        self._names = {label.strip(): name.strip() for label, name in names.items()}

    def get_names(self, labels: Sequence[str]) -> dict[str, str]:
        """Return the names of `labels`, by label. Only a label that consists of words may be missing from the file."""
        names = self._names
        if self._is_list and set(labels) == {str(int(index) + 1) for index in names}:
            names = {str(int(index) + 1): name for index, name in names.items()}  # one-based labels
        matches = {label: names[key] for label, key in match_labels(labels, names).items()}
        missing = [label for label in labels if label not in matches and not (matches and get_readable_name(label))]
        if missing:
            hint = "A list names the labels 0, 1, 2...; use a JSON object for other labels" if self._is_list else ""
            raise UserError(f"{self.file} has no name for the labels {format_list(missing)}. {hint or 'Add them'}.")
        return matches
