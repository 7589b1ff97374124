"""Parses the text of a math answer as a number, a multiple-choice letter or alternatives."""

import re
from fractions import Fraction

MAX_CHARS = 1000
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_POWER = r"\\times10\^\{(-?\d{1,3})\}"
# A minus between two terms, as in 10-4, is no sign.
NUMBER = re.compile(rf"(?:(?<![A-Za-z\d)])-)?\$?(?:{_DIGITS})(?:/\d+|{_POWER})?")
# Unlike two prices, a formula has no space inside its dollars, and no digit after them.
FORMULA = re.compile(
    r"\$\$([^$]{1,500})\$\$|\$(?!\s)([^$\n]{1,500})(?<![\s\\])\$(?![\d<])"
    r"|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]",
    re.DOTALL,
)
_DECIMAL_COMMA = re.compile(r"^(-?0)(?:,|\{,\})(?=\d{3}$)")  # no thousands begin with a zero
_E_NOTATION = re.compile(r"(?<=\d)[eE]([-+]?\d{1,3})(?!\w)")  # with spaces, e is Euler's number
_TIMES_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|×) ?10\^(?:\{(-?\d{1,3})\}|(-?\d{1,3})\b)")  # noqa: RUF001
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_MIXED_NUMBER = re.compile(
    r"(?<![\d.,^_/])(\d{1,9})(?: ?\\[dt]?frac\{(\d{1,9})\}\{| (\d{1,9})/)(\d{1,9})\}?"
)
TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|mathbf|boldsymbol|mathrm|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(
    r"\\left|\\right|\\[,;! ()\[\]]|\\?[$%]|[€£¥₹°~]|\^\{?\\circ\}?|(?<!\d)\*\*|\*\*(?!\d)|\s"
    r"|\b(?:Rs\.?|USD|EUR|GBP|INR|RMB)(?= *\d)"
)
_DIGITS_APART = re.compile(r"(?<=\d) +(?=\d)(?!\d{3}(?!\d))")  # unlike "1 000", "1 2" is a list
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_CHOICE = re.compile(r"[\s$*]*\(?([A-J])(?:\)|[.:](?!\S)|[\s$*.]*$)")
_BEFORE_VALUE = re.compile(r" *(?:\( *([A-J]) *\)|([A-J])[.:)](?= ))(?:\\[ ,;:]|\\q?quad|[ ~:])*")
_OTHER_CHOICE = re.compile(r"(?:\(|(?:,|/|\b[Oo]r|\band) +)([A-J])\b(?! +[a-z]{2})")
_SEPARATOR = re.compile(r"[([{]|[)\]}]|(?<!\\)(?:;|,(?!\d{3}(?!\d)))|\b(?:[Oo]r|and)\b")
DENIED = r"(?:is|was|are|would\sbe)(?:n['\u2019]t|\s+(?:not|wrong|incorrect|false))\b"


def without_e_notation(text: str) -> str:
    """Write each number such as 2e-3 as a product with a power of ten, in LaTeX."""
    return _E_NOTATION.sub(lambda match: rf"\times10^{{{int(match[1])}}}", text)


def plain(text: str) -> str:
    """Give each kind of number one spelling, and take words out of their LaTeX wrappers."""
    text = _BOLD.sub(r"\1", text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
    text = without_e_notation(TEXT.sub(r" \1", text))
    text = _TIMES_TEN.sub(lambda match: rf"\times10^{{{match[1] or match[2]}}}", text)
    text = _MIXED_NUMBER.sub(_improper_fraction, text)
    text = _LATEX_FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)
    text = text.replace("\\varnothing", "\\emptyset")
    return text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")


def _improper_fraction(mixed_number: re.Match[str]) -> str:
    denominator = int(mixed_number[4])
    numerator = int(mixed_number[1]) * denominator + int(mixed_number[2] or mixed_number[3])
    return f"{numerator}/{denominator}"


def bare(text: str) -> str:
    """Return an answer as one line, without the dollars, bold marks or full stop around it."""
    text = _BOLD.sub(r"\1", " ".join(text.split())).rstrip(".")
    formula = FORMULA.fullmatch(text)
    if formula:
        text = formula[formula.lastindex or 0].strip()
    return _DECIMAL_COMMA.sub(r"\1.", text)


def value(answer: str) -> Fraction | str:
    """Return the exact number that an answer is, or else its text without any decoration."""
    text = _DECORATION.sub("", _DIGITS_APART.sub(",", plain(answer))).rstrip(".")
    text = _DECIMAL_COMMA.sub(r"\1.", text)
    number = NUMBER.fullmatch(text) if len(text) <= MAX_CHARS else None
    if number is None or re.search(r"\d,\s", answer):  # "1, 250" is a list
        return text
    numerator, _, denominator = text.partition("\\")[0].replace(",", "").partition("/")
    if int(denominator or 1) == 0:
        return text
    return Fraction(numerator) / int(denominator or 1) * Fraction(10) ** int(number[1] or 0)


def is_spelt_alike(answer: str, label: str) -> bool:
    """Tell whether two texts are the same number, or the same but for decoration and case."""
    return str(value(answer)).casefold() == str(value(label)).casefold()


def choice(answer: str) -> str | None:
    """Return the letter that "C", "(C)" or "C. 15" chooses, unless another is offered too."""
    text = plain(answer[:MAX_CHARS])
    first = _CHOICE.match(text)
    if first is None or re.match(rf"\s*{DENIED}", text[first.end() :]):
        return None
    return first[1] if set(_OTHER_CHOICE.findall(text)) <= {first[1]} else None


def split_choice(answer: str) -> tuple[str | None, str]:
    """Split "(C) 15" into its letter and its value. Any other answer has no letter."""
    text = TEXT.sub(r" \1 ", answer)
    letter = _BEFORE_VALUE.match(text)
    if letter is None:
        return None, answer
    rest = text[letter.end() :].strip()
    if not re.match(r"[-\d$\\(\w]", rest) or _OTHER_CHOICE.search(rest):
        return None, answer
    return letter[1] or letter[2], rest


def listed(answer: str) -> list[str]:
    """Split an answer at each comma, "and" and "or" that stands outside all brackets."""
    text = plain(answer[:MAX_CHARS])
    parts = []
    depth = 0
    start = 0
    for mark in _SEPARATOR.finditer(text):
        if mark[0] in "([{":
            depth += 1
        elif mark[0] in ")]}":
            depth -= 1
        elif depth == 0:
            parts.append(text[start : mark.start()])
            start = mark.end()
    parts.append(text[start:])
    return [bare(part) for part in parts if part.strip()]
