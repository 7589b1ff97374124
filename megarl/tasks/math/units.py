"""Splits the unit off the end of a math answer, as in "5 cm" or "5 red marbles"."""

import re
import unicodedata

from megarl.tasks.math.text import TEXT
from megarl.tasks.math.words import FUNCTIONS, NEGATION, NUMBER_WORD, OPERATION, UNIT_OF

# These units may also be written as several words.
_PARTS_OF = {
    "mph": {"mi", "h"},
    "kph": {"km", "h"},
    "celsius": {"deg", "celsius"},
    "fahrenheit": {"deg", "fahrenheit"},
}
_POWER_OF = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cubed": "^3"}
_ORDINAL = re.compile(r"(\d+)\^?\{?(?:\\text\{ ?)?(?:st|nd|rd|th)\}*")
_TEMPERATURE = re.compile(r"(?:\^\{?\\circ\}?|°)(?: |\\,)*([CF])$")
_SYMBOL = re.compile(r"[A-Z][a-z]|[a-z][A-Z]|[kMG][A-Z]")  # of a unit, such as kN or Nm
_GREEK = r"alpha|beta|gamma|delta|epsilon|theta|lambda|sigma|tau|phi|omega|rho"
_IRREGULAR_PLURAL = re.compile("people|children|(?:wo)?men|teeth|mice|geese|fish|sheep|deer|dice")

_SMALL_NUMBER = (
    r"one|two|three|four|five|six|seven|eight|nine|eleven|twelve|[a-z]+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
_FUNCTION_WORD = r"twice|thrice|double|triple|choose|inverse|reciprocal|opposite|prime|bang"
_DOUBT = r"or|least|most|maybe|perhaps|unless|wrong|incorrect|false|is|was|zero"
_REJECTION = r"fails?|nope|invalid|impossible|undefined|but|ish|onwards?|upwards?|downwards?"
_NO_UNIT = re.compile(
    rf"{NUMBER_WORD}|{OPERATION}|{NEGATION}|{_DOUBT}|{_REJECTION}|than|less|power"
    r"|[万亿千百的不负]|[平立次]方$"
)
# These may describe a noun, as in "5 two-liter bottles", and without one they change the value.
_NEEDS_NOUN = re.compile(
    rf"{_SMALL_NUMBER}|{_FUNCTION_WORD}|{_GREEK}|\w{{2,}}ed|and|over|under|above|below|beyond"
    r"|itself|square|cube|quarter|mega|kilo|grand|infinity|something|about|almost|possibly|probably"
)

_LATEX_SPACE = re.compile(r"\\[,;! ]|~|\\q?quad\b")
_EXPONENT = r"(?:\^\{?-?[123]\}?|[²³])"
_UNIT_WORD = re.compile(rf"[^\W\d_²³][^\W\d_²³'\u2019.-]*(?:['\u2019.-][^\W\d_]+)*\.?{_EXPONENT}?")
_IN_TEXT = "\N{ZERO WIDTH SPACE}"  # stands before each word that was in \text{}


def split_unit(
    answer: str, takes_letters: bool, takes_any_noun: bool
) -> tuple[str, frozenset[str]]:
    """Split "5 square cm" into the value's text and the units that it names.

    An answer that does not end with a unit is returned whole, with no units.

    Args:
        takes_letters: a single letter after a space may be a unit, even outside of \\text{}.
        takes_any_noun: a unit need not be a measure or a plural. This is not for labels, in which
            such a word may be the point, as in "4 July".
    """
    ordinal = _ORDINAL.fullmatch(answer)
    if ordinal:
        return ordinal[1], frozenset()
    text = TEXT.sub(_with_marked_words, _with_units_as_words(answer))
    text = _LATEX_SPACE.sub(" ", text)
    for boundary in re.finditer(r"(?<=[\d})\]$%°π])|(?<=\\pi)\b|(?<=\\circ)\b| (?=\u200b)", text):
        number = text[: boundary.end()]
        if _IN_TEXT in number and not number[-1].isdigit():
            continue
        units = _units(text[boundary.end() :], takes_letters, takes_any_noun or number == "1")
        if units and number.strip():
            return number.replace(_IN_TEXT, "").strip(), units
    return answer, frozenset()


def _with_units_as_words(answer: str) -> str:
    """Spell out the units that LaTeX writes with commands: temperatures, ohms and micrometers."""
    temperature = _TEMPERATURE.search(TEXT.sub(r"\1", answer).rstrip())
    if temperature:
        scale = "celsius" if temperature[1] == "C" else "fahrenheit"
        return f"{temperature.string[: temperature.start()]} {scale}"
    answer = re.sub(r"\\mu ?\\(?:text|mathrm)\{ ?m\}", r"\\text{ μm}", answer)
    return re.sub(r"\\Omega$", r"\\text{ ohm}", answer)


def _with_marked_words(text: re.Match[str]) -> str:
    return re.sub(r"(?<![^ /])(?=\S)", _IN_TEXT, f" {text[1]}")


def _units(phrase: str, takes_letters: bool, takes_any_noun: bool) -> frozenset[str]:
    """Return the units that a phrase names. It names none if any word could change the value."""
    measures: set[str] = set()
    plurals: set[str] = set()
    others: set[str] = set()
    powers = {f"^{digit}" for digit in re.findall("[23]", unicodedata.normalize("NFKC", phrase))}
    needs_noun = False
    is_spaced = phrase.startswith(" ")
    for token in re.split(r"[ /(),]+|\\cdot", phrase.strip(" .")):
        is_text = token.startswith(_IN_TEXT)
        token = token.replace(_IN_TEXT, "")
        if not token:
            continue
        if not _UNIT_WORD.fullmatch(token):
            return frozenset()
        word = re.sub(rf"\.|{_EXPONENT}", "", token).lower()
        is_after_unit = bool(measures or plurals)
        if token == "A" and is_text:
            word = "ampere"
        if len(word) == 1 and word.isascii() and not (word == "a" and (is_after_unit or others)):
            is_unit = is_text or is_after_unit or "/" in phrase or (takes_letters and is_spaced)
            if not (is_unit and word in UNIT_OF) or token == "k":  # 5 k may be 5,000
                return frozenset()
        is_real_root = word == "root" and bool(others)
        if _NO_UNIT.fullmatch(word) and not (is_real_root or (measures and word in _POWER_OF)):
            return frozenset()
        if word in _POWER_OF:
            powers.add(_POWER_OF[word])
        if word in UNIT_OF and not (word == "in" and (is_after_unit or others)):
            measures.add(UNIT_OF[word])
        elif _NEEDS_NOUN.fullmatch(word) or FUNCTIONS.fullmatch(word):
            needs_noun = True
            plurals.discard("times")  # as in "5 times two"
        elif is_text or is_spaced or not word.isascii():
            if _is_counted(word):
                plurals.add(word)
            elif _may_be_noun(word, is_text) or (is_text and _SYMBOL.fullmatch(token)):
                others.add(word)
    if measures:
        parts = (part for measure in measures for part in _PARTS_OF.get(measure, [measure]))
        return frozenset({*parts, *powers})
    return frozenset(plurals or (others if takes_any_noun and not needs_noun else ()))


def _may_be_noun(word: str, is_text: bool) -> bool:
    """Tell a word from a product of variables, as "egg" from "xyz", and from Chinese operations."""
    if len(word) < 3 or re.search(r"[\u4e00-\u9fff]", word):
        return False
    return is_text or (bool(re.search("[aeiou]", word)) and word not in "abcdef")


def _is_counted(word: str) -> bool:
    """Tell whether a word names things that can be counted: a plural, or a Chinese measure word."""
    is_plural = len(word) > 3 and word.endswith("s")
    is_measure_word = re.fullmatch(r"[\u4e00-\u9fff]{1,4}", word) and not _NO_UNIT.search(word)
    return bool(is_plural or is_measure_word or _IRREGULAR_PLURAL.fullmatch(word))


def are_compatible(first: frozenset[str], second: frozenset[str]) -> bool:
    """Tell whether two values' units agree. Having none, or plain "units", agrees with any."""
    return first == second or not first or not second or "unit" in first | second
