"""Words beside a number may name its unit, as in "5 cm", or change it, as in "5 squared".

Nouns cannot be listed, but the words that deny a number or compute with it can. So a word beside a
number is harmless unless it is one of those, or could be a variable.
"""

import re

from megarl.tasks.math.text import DENIED, TEXT

# Each entry has the spellings of one unit. A plural in -s is added to each.
_MEASURES = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "dm decimeter", "m meter metre"),
    *("km kilometer kilometre", "nm nanometer", "in inch inches", "ft foot feet", "yd yard"),
    *(
        "mi mile",
        "mph",
        "kph kmh",
        "千克",
        "千米",
        "mg milligram",
        "g gram",
        "kg kilogram kilo",
        "lb pound",
    ),
    *("oz ounce", "ton tonne", "ml milliliter millilitre", "l liter litre", "gal gallon", "cup"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month"),
    *("yr year", "usd dollar", "cent", "eur euro", "yuan 元", "yen", "percent", "deg degree"),
    *("rad radian", "unit", "n newton", "j joule", "kj kilojoule", "w watt", "kw kilowatt"),
    *("kwh", "v volt", "ohm", "hz hertz", "pa pascal", "kpa", "atm", "mol mole", "ev", "kelvin"),
    *("cal calorie", "kcal", "kb kilobyte", "mb megabyte", "gb gigabyte", "am", "pm"),
    *("cc", "rpm", "psi", "rmb", "gbp", "inr", "μm", "celsius", "fahrenheit"),
)
UNIT_OF = {
    spelling + ending: entry.split()[0]
    for entry in _MEASURES
    for spelling in entry.split()
    for ending in (("s", "") if len(spelling) > 1 else ("",))
} | {"ms": "ms", "ω": "ohm", "ampere": "amp", "amps": "amp", "k": "kelvin"}

NUMBER_WORD = (
    r"(?:(?:ten|dozen|hundred|thousand|[a-z]+illion)(?:th)?|lakh|crore|gross|half|halve|third"
    r"|(?:four|fif|six|seven|eigh|nin|eleven|twelf|[a-z]+teen|[a-z]+tie)th)s?"
)
OPERATION = (
    r"squared|cubed|factorial|doubled|tripled|halved|negated|inverted|reversed|divided|multiplied"
    r"|raised|plus|minus|negative|pi|sqrt|root|mod|modulo"
)
NEGATION = r"not|no|never|cannot|neither|nor|except|excluding|\w+n['\u2019]t"

_FILLER = (
    r"be|been|is|are|was|equals?|to|exactly|quite|really|even|think|believe|sure|true|that|it"
    r"|the|final|answer|result|way|have|has"
)
_CHANGED_BY_WHAT_PRECEDES = re.compile(
    rf"""(?:
        \b(?:{NEGATION})(?:[\s:]+(?:{_FILLER}))*[\s:=]*
        | \b(?:negative|minus|plus|times|than|least|most|over|under|above|below|twice|double|triple
            |sqrt|root|log|ln|sin|cos|tan|mod|modulo|anything\ but|up\ to|divided\ by|multiplied\ by
            |(?:out|root|square|cube|power|half|third|quarter|negative|opposite|reciprocal|inverse
               |factorial|multiple|instead|successor|predecessor|logarithm)\ of
            |different\ from|unlike|number\ (?:after|before)
            |(?:twice|thrice|half|double|triple)\ the\ (?:number|value))
        | \d\ (?:to|x) | \d:(?!\ ) | [<>!]= | (?<![-=])> | [-+*/^_<{{|√∛±×÷·≠≤≥\u2013] | \w\(
        | \\(?!approx\b|q?quad\b|Rightarrow\b|implies\b)[a-z]+(?:\ ?[=(])?
        | 不是 | 不等于 | 负
    )\ *(?:\\?\$|\()?$""",  # noqa: RUF001
    re.IGNORECASE | re.VERBOSE,
)
# The bound is what was asked for in "she needs at least 5 buses".
_REQUIREMENT = re.compile(
    r"\b(?:needs?|requires?|must|can|could)(?: (?!be\b|not\b)[a-z]+){0,3} at (?:least|most) \$?$"
)
_VARIABLE = r"(?!(?-i:I)\b)[b-z]\b(?![.'\u2019]\w|-[a-z]{2})"
_CHANGED_BY_WHAT_FOLLOWS = re.compile(
    rf"""\ *(?:
        (?:{NUMBER_WORD}|{OPERATION})\b | to\ the\ (?:power|\w+th)\b | and\ an?\ {NUMBER_WORD}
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
FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|inf(?:inity)?")
_USUAL_PRODUCT = re.compile(r"[wxyz]{2,4}|[abc]{2}|[b-df-hj-np-tv-xz]{2}|[uv]{2}")


def stands_alone(text: str, start: int, end: int) -> bool:
    """Tell whether the value at text[start:end] stands unmodified by the words around it.

    It does not in "not 5", "2^5", "5 million" or "5x".
    """
    before = text[max(start - _CONTEXT_CHARS, 0) : start].rpartition("\n")[2]
    after = text[end : end + _CONTEXT_CHARS].partition("\n")[0]
    before = re.sub(" +", " ", before)
    is_list_item = before.lstrip() in ("- ", "* ") and re.match(r" [a-z]{2}", after)
    is_exempt = is_list_item or _REQUIREMENT.search(before)
    if _CHANGED_BY_WHAT_PRECEDES.search(before) and not is_exempt:
        return False
    if re.search(r"[A-Za-z]$", before) or _CHANGED_BY_WHAT_FOLLOWS.match(after):
        return False
    # Letters that touch the number, or one letter by itself, are variables unless they are a unit.
    letters = re.match(rf"[A-Za-z]+| +{_VARIABLE}", after, re.IGNORECASE)
    if letters is None:
        return True
    word = letters[0].strip()
    return word not in ("n", "k", "K") and (
        word.lower() in UNIT_OF or word in ("st", "nd", "rd", "th")
    )


def is_denied(text: str) -> bool:
    """Tell whether a text has a word of negation."""
    return bool(re.search(rf"\b(?:{NEGATION})\b", text, re.IGNORECASE))


def without_statement(answer: str) -> str:
    """Remove words such as "The sum is" from the start of an answer, unless they deny it."""
    text = " ".join(TEXT.sub(r" \1 ", answer).split())
    statement = _STATEMENT.match(text)
    assert statement is not None  # all its parts are optional
    if not statement[0] or is_denied(statement[0]):
        return answer
    return text[statement.end() :]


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
        if not (is_product or FUNCTIONS.fullmatch(run) or run in ("and", "or")):
            words.append(run.casefold())
    return words
