"""Reads one answer's text: as a number, as a choice's letter, or as several alternatives."""

import re
from fractions import Fraction

MAX_CHARS = 1000
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_POWER = r"\\times10\^\{(-?\d{1,3})\}"
# A minus between two terms, as in 10-4, is no sign.
NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_DIGITS})(?:/\d+|{_POWER})?")
# Unlike two prices, a formula has no space inside its dollars, and no digit after them.
FORMULA = re.compile(
    r"\$\$([^$]{1,500})\$\$|\$(?!\s)([^$\n]{1,500})(?<![\s\\])\$(?![\d<])"
    r"|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]",
    re.DOTALL,
)
_E_NOTATION = re.compile(r"(?<=\d)[eE]([-+]?\d{1,3})(?!\w)")  # with spaces, e is Euler's number
_TIMES_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|×) ?10\^(?:\{(-?\d{1,3})\}|(-?\d{1,3})\b)")  # noqa: RUF001
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_MIXED = re.compile(
    r"(?<![\d.,^_/])(\d{1,9})(?: ?\\[dt]?frac\{(\d{1,9})\}\{| (\d{1,9})/)(\d{1,9})\}?"
)
_WORD = re.compile(r"(?!thousand|[mb]illion|squared|cubed)\(?[A-Za-z][A-Za-z'/-]*[).,;:]*|[.,]")
_TEXT = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\left|\\right|\\[,;! ()\[\]]|\\?[$%]|\^\{?\\circ\}?|\*\*|\s")
_CHOICE = re.compile(r"[\s$*]*\(?([A-J])(?:\)|[.:](?!\S)|[\s$*.]*$)")
_OTHER_CHOICE = re.compile(r"(?:\(|(?:,|/|\b[Oo]r|\band) +)([A-J])\b(?! +[a-z]{2})")
_SEPARATOR = re.compile(r"[([{]|[)\]}]|(?<!\\)(?:;|,(?!\d{3}(?!\d)))|\b(?:[Oo]r|and)\b")


def without_e_notation(text: str) -> str:
    return _E_NOTATION.sub(lambda match: rf"\times10^{{{int(match[1])}}}", text)


def plain(text: str) -> str:
    """One spelling for each kind of number, and words without their LaTeX wrappers."""
    text = _TEXT.sub(r" \1", text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
    text = _TIMES_TEN.sub(lambda m: rf"\times10^{{{m[1] or m[2]}}}", without_e_notation(text))
    text = _MIXED.sub(lambda m: f"{int(m[1]) * int(m[4]) + int(m[2] or m[3])}/{m[4]}", text)
    text = _LATEX_FRACTION.sub(lambda m: f"{m[1] or m[2]}/{m[3] or m[4]}", text)
    return text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")


def bare(text: str) -> str:
    """One line of LaTeX, without the marks around it."""
    text = " ".join(text.split()).rstrip(".")
    formula = FORMULA.fullmatch(text)
    return str(formula[formula.lastindex or 0]) if formula else text


def value(answer: str) -> Fraction | str:
    """An exact number where the answer is one, else its text without decoration."""
    text = _DECORATION.sub("", plain(answer)).rstrip(".")
    if len(text) <= MAX_CHARS and (number := NUMBER.fullmatch(text)):
        numerator, _, denominator = text.partition("\\")[0].replace(",", "").partition("/")
        if int(denominator or 1):
            return Fraction(numerator) / int(denominator or 1) * Fraction(10) ** int(number[1] or 0)
    return text


def number_in(answer: str) -> Fraction | str | None:
    """The number in "x = 5" or "18 dollars. Next", but none in "2\\pi", "x > 5" or "3 or 4"."""
    sentence = re.split(r"[.!]\s", plain(answer[:MAX_CHARS]))[0]
    words = _DECORATION.sub(" ", re.split(r"(?<![<>!])=", sentence)[-1]).split()
    others = [word.strip(".,;:\"'*€£¥") for word in words if not _WORD.fullmatch(word)]
    return value(others[0]) if len(others) == 1 and NUMBER.fullmatch(others[0]) else None


def choice(answer: str) -> str | None:
    """The letter that "C", "(C)" or "C. 15" chooses, unless the answer offers another too."""
    text = plain(answer[:MAX_CHARS])
    if (first := _CHOICE.match(text)) and set(_OTHER_CHOICE.findall(text)) <= {first[1]}:
        return first[1]
    return None


def alternatives(answer: str) -> list[str]:
    """The different values that a comma, "and" or "or" joins outside all brackets."""
    text, depth, start, parts = plain(answer[:MAX_CHARS]), 0, 0, []
    for mark in _SEPARATOR.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 and mark[0] not in ")]}":
            parts.append(text[start : mark.start()])
            start = mark.end()
    with_value = (
        bare(part) for part in [*parts, text[start:]] if re.search(r"\d|\\[a-z]{2}", part)
    )
    by_value = {value(part) if (n := number_in(part)) is None else n: part for part in with_value}
    return list(by_value.values())
