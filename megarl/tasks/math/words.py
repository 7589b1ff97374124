"""Words beside a number may name its unit, as in "5 cm", or change it, as in "5 squared".

In a marked answer only a unit may follow the value. In prose any word may stand beside a number,
except those that deny it or compute with it.
"""

import re

from megarl.tasks.math.text import DENIED, TEXT

# Each entry has the spellings of one unit. A plural in -s is added to each.
_MEASURES = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "dm decimeter", "m meter metre"),
    *("km kilometer kilometre", "nm nanometer", "in inch inches", "ft foot feet", "yd yard"),
    *("mi mile", "mph", "kph kmh", "mg milligram", "g gram", "kg kilogram kilo", "lb pound"),
    *("oz ounce", "ton tonne", "ml milliliter millilitre", "l liter litre", "gal gallon", "cup"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month"),
    *("yr year", "usd dollar", "cent", "eur euro", "yuan 元", "yen", "percent", "deg degree"),
    *("rad radian", "unit", "n newton", "j joule", "kj kilojoule", "w watt", "kw kilowatt"),
    *("kwh", "v volt", "ohm", "hz hertz", "pa pascal", "kpa", "atm", "mol mole", "ev", "kelvin"),
    *("cal calorie", "kcal", "kb kilobyte", "mb megabyte", "gb gigabyte", "am", "pm"),
)
_UNIT_OF = {
    spelling + ending: entry.split()[0]
    for entry in _MEASURES
    for spelling in entry.split()
    for ending in (("s", "") if len(spelling) > 1 else ("",))
} | {"ms": "ms"}
_IRREGULAR_PLURAL = re.compile("people|children|(?:wo)?men|teeth|mice|geese|fish|sheep|deer|dice")

_NUMBER_WORD = (
    r"(?:(?:ten|dozen|hundred|thousand|[a-z]+illion)(?:th)?|lakh|crore|half|halve|third"
    r"|(?:four|fif|six|seven|eigh|nin)th)s?"
)
_OPERATION = (
    r"squared|cubed|factorial|doubled|tripled|halved|negated|inverted|reversed|divided|multiplied"
    r"|raised|plus|minus|negative|pi|sqrt|root|mod|modulo"
)
_NEGATION = r"not|no|never|cannot|neither|nor|except|excluding|\w+n['\u2019]t"
_DOUBT = r"or|least|most|maybe|perhaps|unless|wrong|incorrect|false|is|was|zero"
_NO_UNIT = re.compile(rf"{_NUMBER_WORD}|{_OPERATION}|{_NEGATION}|{_DOUBT}|than|less|[万亿千百]")

_FILLER = (
    r"be|been|is|are|was|equals?|to|exactly|quite|really|even|think|believe|sure|true|that|it"
    r"|the|final|answer|result|way|have|has"
)
_CHANGED_BY_WHAT_PRECEDES = re.compile(
    rf"""(?:
        \b(?:{_NEGATION})(?:[\s:]+(?:{_FILLER}))*[\s:=]*
        | \b(?:negative|minus|plus|times|than|least|most|over|under|above|below|twice|double|triple
            |sqrt|root|log|ln|sin|cos|tan|mod|modulo|anything\ but|up\ to|divided\ by|multiplied\ by
            |(?:out|root|square|cube|power|half|third|quarter|negative|opposite|reciprocal|inverse
               |factorial|multiple|instead)\ of|different\ from|unlike)
        | \d\ (?:to|x) | \d:(?!\ ) | [<>!]= | (?<![-=])> | [-+*/^_<{{|√∛±×÷·≠≤≥\u2013] | \w\(
        | \\(?!approx\b|q?quad\b|Rightarrow\b|implies\b)[a-z]+(?:\ ?[=(])?
        | 不是 | 不等于 | 负
    )\ *(?:\\?\$|\()?$""",  # noqa: RUF001
    re.IGNORECASE | re.VERBOSE,
)
_VARIABLE = r"[b-z]\b(?![.'\u2019]\w)"
_CHANGED_BY_WHAT_FOLLOWS = re.compile(
    rf"""\ *(?:
        (?:{_NUMBER_WORD}|{_OPERATION})\b | to\ the\ (?:power|\w+th)\b | and\ an?\ {_NUMBER_WORD}
        | or\ (?:more|less|fewer|greater|higher|lower|so|above|below)\b | at\ (?:least|most)\b
        | (?:\w+\ )?below\ zero | {DENIED}
        | (?:times|over|(?:more|less)\ than|[-*/,])\ *(?:{_VARIABLE}|pi\b|\\[a-z])
        | [+^_<>×÷·√π²³≠≤≥万亿千百] | \\(?!q?quad\b)[a-z]
    )""",  # noqa: RUF001
    re.IGNORECASE | re.VERBOSE,
)
_CONTEXT_CHARS = 80

_STATEMENT = re.compile(
    r"(?:(?:[^\W\d_][\w'\u2019]*,? )*?(?:is|are|was|were|be|equals|has|have|had)\b:? ?"
    r"|[^\W\d_]{2}(?:[^\W\d_]| )*: ?)?(?:(?:exactly|about|approximately|a total of|\\approx|≈) ?)?",
    re.IGNORECASE,
)
_LATEX_SPACE = re.compile(r"\\[,;! ]|~|\\q?quad\b")
_EXPONENT = r"(?:\^\{?-?[123]\}?|[²³])"
_UNIT_WORD = re.compile(rf"[^\W\d_²³][^\W\d_²³'\u2019.-]*(?:['\u2019.-][^\W\d_]+)*\.?{_EXPONENT}?")
_IN_TEXT = "\N{ZERO WIDTH SPACE}"  # stands before each word that was in \text{}

_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|inf(?:inity)?")
_USUAL_PRODUCT = re.compile(r"[wxyz]{2,4}|[abc]{2}|[mn]{2}|[pq]{2}|[uv]{2}")


def stands_alone(text: str, start: int, end: int) -> bool:
    """Tell whether prose offers the value at text[start:end] as it is.

    It does not in "not 5", "2^5", "5 million" or "5x".
    """
    before = text[max(start - _CONTEXT_CHARS, 0) : start].rpartition("\n")[2]
    after = text[end : end + _CONTEXT_CHARS].partition("\n")[0]
    if _CHANGED_BY_WHAT_PRECEDES.search(re.sub(" +", " ", before)):
        return False
    if re.search(r"[A-Za-z]$", before) or _CHANGED_BY_WHAT_FOLLOWS.match(after):
        return False
    # Letters that touch the number, or one letter by itself, are variables unless they are a unit.
    letters = re.match(rf"[A-Za-z]+| +(?!I\b|A\b){_VARIABLE}", after, re.IGNORECASE)
    if letters is None:
        return True
    word = letters[0].strip()
    return word != "n" and (word.lower() in _UNIT_OF or word in ("st", "nd", "rd", "th"))


def is_denied(text: str) -> bool:
    """Tell whether a text has a word of negation."""
    return bool(re.search(rf"\b(?:{_NEGATION})\b", text, re.IGNORECASE))


def without_statement(answer: str) -> str:
    """Remove words such as "The sum is" from the start of an answer, unless they deny it."""
    text = " ".join(TEXT.sub(r" \1 ", answer).split())
    statement = _STATEMENT.match(text)
    assert statement is not None  # all its parts are optional
    if not statement[0] or is_denied(statement[0]):
        return answer
    return text[statement.end() :]


def split_unit(answer: str, takes_letters: bool) -> tuple[str, frozenset[str]]:
    """Split "5 square cm" into the value's text and the units that it names.

    An answer that does not end with a unit is returned whole, with no units.

    Args:
        takes_letters: a single letter after a space may be a unit, even outside of \\text{}.
    """
    text = TEXT.sub(lambda match: re.sub(r"(?<![^ /])(?=\S)", _IN_TEXT, f" {match[1]}"), answer)
    text = _LATEX_SPACE.sub(" ", text)
    for boundary in re.finditer(r"(?<=[\d})\]$%°π])|(?<=\\pi)\b|(?<=\\circ)\b", text):
        phrase = text[boundary.end() :]
        if text[: boundary.end()] == "1":  # "1 apple" has no plural to go by
            phrase = _in_plural(phrase)
        units = _units(phrase, takes_letters)
        if units:
            return text[: boundary.end()].replace(_IN_TEXT, "").strip(), units
    return answer, frozenset()


def _in_plural(phrase: str) -> str:
    """Add an s to a phrase that is a single word, unless that is a unit or could change a value."""
    word = phrase.strip(f" {_IN_TEXT}").lower()
    is_noun = re.fullmatch("[a-z]{3,}", word) and not _FUNCTIONS.fullmatch(word)
    return (
        f"{phrase}s" if is_noun and not (word in _UNIT_OF or _NO_UNIT.fullmatch(word)) else phrase
    )


def _units(phrase: str, takes_letters: bool) -> frozenset[str]:
    """Return the units that a phrase names. It names none if any word could change the value."""
    measures: set[str] = set()
    nouns: set[str] = set()
    is_spaced = phrase.startswith(" ")
    for token in re.split(r"[ /(),]+|\\cdot", phrase.strip(" .")):
        is_text = token.startswith(_IN_TEXT)
        token = token.replace(_IN_TEXT, "")
        if not token:
            continue
        if not _UNIT_WORD.fullmatch(token):
            return frozenset()
        word = re.sub(rf"\.|{_EXPONENT}", "", token).lower()
        is_after_unit = bool(measures or nouns)
        if len(word) == 1 and word.isascii() and not (word == "a" and is_after_unit):
            is_unit = is_text or is_after_unit or "/" in phrase or (takes_letters and is_spaced)
            if not (is_unit and word in _UNIT_OF):
                return frozenset()
        if _NO_UNIT.fullmatch(word) and not (measures and word in ("squared", "cubed")):
            return frozenset()
        if word in _UNIT_OF and not (word == "in" and is_after_unit):
            measures.add(_UNIT_OF[word])
        elif (is_text or is_spaced or not word.isascii()) and _is_counted(word):
            nouns.add(word)
    return frozenset(measures or nouns)


def _is_counted(word: str) -> bool:
    """Tell whether a word names things that can be counted: a plural, or a Chinese measure word."""
    is_plural = len(word) > 3 and word.endswith("s") and not _FUNCTIONS.fullmatch(word)
    is_measure_word = re.fullmatch(r"[\u4e00-\u9fff]{1,3}", word) and not _NO_UNIT.search(word)
    return bool(is_plural or is_measure_word or _IRREGULAR_PLURAL.fullmatch(word))


def words_in(expression: str) -> list[str]:
    """Return the words of an expression in order, without commands, functions and products.

    Math-Verify would read a word as a product of its letters, so that "listen" equalled "silent".
    """
    text = TEXT.sub(r" \1 ", expression)
    text = re.sub(r"\\(?:begin|end|operatorname)\{\w+\*?\}(?:\{[lcr|]+\})?|\\[A-Za-z]+", "^", text)
    is_algebra = bool(re.search(r"[+*/^_=<>]|\d[A-Za-z]|(?<![A-Za-z]{3})-|\)\(", text))
    if not (is_algebra or re.search(r"[\d,()]", text) or _USUAL_PRODUCT.fullmatch(text.strip())):
        return text.casefold().split()  # the order of single letters matters too, as in "A B C"
    words = []
    for run in re.findall(r"[^\W\d_]{2,}", text):
        is_short = len(run) == 2 or (len(run) == 3 and run.islower())
        is_product = (is_algebra and is_short) or _USUAL_PRODUCT.fullmatch(run)
        if not (is_product or _FUNCTIONS.fullmatch(run) or run in ("and", "or")):
            words.append(run.casefold())
    return words
