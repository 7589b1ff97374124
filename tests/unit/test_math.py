"""The math reward pays for an answer that equals the label, and for no other."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from megarl.tasks.math import as_answer, compute_score
from megarl.tasks.math.labels import why_unfit
from tests.support.worlds import ROOT

GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"
PROSE = "Suppose that the claim is false, and take the least number for which it fails. " * 2


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{3} or rather \boxed{4}, from 5", "4", 1),
        (r"\boxed{3} or rather \boxed{4}", "3", 0),
        (r"\boxed{42}" + " and 7" * 100, "42", 1),
        (r"\boxed{\dfrac12}", 0.5, 1),
        (r"\boxed{2\pi}", "2", 0),
        (r"\boxed{2x}", "2", 0),
        (r"\boxed{3 or 4}", "4", 0),
        (r"\boxed{x = -5}", -5, 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{\text{yes}}", "yes", 1),
        (r"\boxed{}", "", 0),
        (r"5, so \boxed{}", "5", 0),
        (r"5, so \boxed{5", "5", 0),
        ("", "", 0),
        ("#### 1,200\nQuestion 2", "She has 3 + 4.\n#### 1200", 1),
        ("#### 3", "She has 3 + 4.\n#### 1200", 0),
        ("#### 72\n" + "more text 9 " * 50, "72", 1),
        ("The answer is $18.00. It took 3 days.", 18, 1),
        ("The answer is below.\n2 + 2 = 4.", 4, 1),
        ("16 + 38 = 54.", "54", 1),
        ("54 is wrong: 16 + 38 = 55", "54", 0),
        ("10-4", "4", 0),
        ("It is -4", "4", 0),
        ("7", "007", 1),
        ("0", 0, 1),
        ("1/0", "1", 0),
        ("9" * 5000, "9", 0),
        ("so 12", ["11", "12"], 1),
        ("None", None, 0),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{\frac{\sqrt{2}}{3}}", r"\frac{1}{\sqrt{2}}", 0),
        (r"\boxed{x^2 + 2x + 1}", "$(x+1)^2$", 1),
        (r"\boxed{2^3}", 8, 1),
        (r"\boxed{0.3333333}", "1/3", 1),
        (r"\boxed{0.33}", "1/3", 0),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"\boxed{(2, 1)}", "(1,2)", 0),
        (r"The answer is $\sqrt{8}$, after 3 steps.", r"2\sqrt{2}", 1),
        *((rf"\boxed{{{x}}}", 5, 0) for x in ("x>5", "x<=5", "5!", "5-x", "x/5", "(5,x)", "√5")),
        ("The answer is 5!", 5, 1),
        (r"\boxed{2\frac{1}{2}}", 2.5, 1),
        (r"\boxed{10.5}", r"2\frac{1}{2}", 0),
        (r"\boxed{1 1/2}", 1.5, 1),
        ("#### Step 2: total\nThe answer is 5.", 5, 1),
        ("#### Final Answer\nShe has 18 eggs.", 18, 1),
        ("**Answer:**\n42\n\nCheck: 6*7", 42, 1),
        ("So we get $2^3$.", 3, 0),
        ("So we get $2^3$.", 8, 1),
        ("It is 12 for all $x$.", 12, 1),
        ("She pays $5 and gets $6.", 6, 1),
        # Alternatives are no answer.
        *(
            (text, 8, 0)
            for text in ("The answer is 8 or 9", "So 6, 7 or 8.", "5 6 7 8", "#### 7, 8")
        ),
        *(
            (text, 8, 0)
            for text in (r"\boxed{y=7 \text{ or } y=8}", "Answer: $8$ or $9$", "$7$ or $8$")
        ),
        ("Answer: 8. Or maybe 9.", 8, 0),
        ("Answer: 8. She had 3, and then 5 more.", 8, 1),
        ("After day 3, 8 remain.", 8, 1),
        ("Was it 7 or 8? A recount shows 8.", 8, 1),
        (r"\boxed{3, -3}", r"\pm 3", 1),
        (r"\boxed{1,250}", 1250, 1),
        # Boxes side by side are one answer.
        (r"$x = \boxed{4}$ and $x = \boxed{-1}$", "-1, 4", 1),
        (r"$x = \boxed{4}$ and $x = \boxed{-1}$", -1, 0),
        (r"\boxed{1}, \boxed{250}", 1250, 0),
        (r"\boxed{4}", r"So \boxed{-1} or \boxed{4}.", 0),
        ("\\[ \\boxed{4} \\]\n\\boxed{4.0}", 4, 1),
        (r"\boxed{\boxed{4}}", 4, 1),
        ("<answer>4, -1" + ", 4" * 400 + ", 9</answer>", "-1, 4", 0),  # past the length limit
        # Tags.
        ("<answer>8</answer> in 3 steps", "<answer> 8 </answer>", 1),
        (r"\boxed{7} <answer>8 apples</answer>", 8, 1),
        ("<answer>8", 8, 0),
        ("<answer>y + 8</answer>", 8, 0),
        (r"<think>\boxed{8}</think>No idea.", 8, 0),
        (r"\boxed{7}?</think>It is 8.", 8, 1),
        (r"<think>\boxed{8}, but", 8, 0),
        # Small and large numbers.
        (r"\boxed{0.0000002}", "0.0000001", 0),
        (r"\boxed{x = 2^{-70}}", "2^{-71}", 0),
        (r"\boxed{2^{-70}}", r"\frac{1}{4^{35}}", 1),
        (r"\boxed{100001}", 100000, 0),
        (r"\boxed{2 \cdot 10^{-7}}", 2e-07, 1),
        (r"\boxed{\frac{1}{10^5}}", 1e-05, 1),
        ("It is 1.5E4.", 15000, 1),
        ("It is 1.5e-4", 4, 0),
        (r"\boxed{3e - 1}", 0.3, 0),
        # Choices.
        *(
            (text, "B", 1)
            for text in (r"\boxed{\textbf{(B) } 7}", "Answer: B. 7", "(B)", "B) seven")
        ),
        *((text, "B", 0) for text in ("Answer: (B) or (D)", r"\boxed{B + 1}", r"\boxed{(A) B}")),
    ],
)
def test_math(response, label, score):
    assert compute_score(solution_str=response, ground_truth=label) == score


OTHER_VALUES = [
    *("5 y", "5n", "5 k", r"5 \text{ x}", "negative 5", "minus 5", r"\text{not } 5", "at least 5"),
    *(r"5 \text{ squared}", "5 cubed", r"5 \text{ million}", "5 hundred", "5 dozen eggs"),
    *("5 factorial", "5 thirds", "5 pi", r"5\pi", "5 or more", r"5 \text{ is wrong}", "twice 5"),
    *("more than 5", "anything but 5", "the square root of 5", "half of 5", "log 5", "sqrt(5)"),
    *(
        r"x \neq 5",
        "x != 5",
        "x >= 5",
        "2^5",
        "3 + 5",
        "3:5",
        "-5",
        "5 and a half",
        "5万",
        "unlike 5",
        "5 quadrillion",
        "5 elevenths",
        "twice the number 5",
        "the successor of 5",
        "5 degrees below zero",
    ),
]


@pytest.mark.parametrize("form", [r"\boxed{%s}", "#### %s", "The answer is %s.", "So we get %s."])
def test_words_that_change_a_number_earn_nothing(form):
    paid = [text for text in OTHER_VALUES if compute_score("", form % text, 5)]
    assert paid == []


SAME_VALUES = [
    *(r"5 \text{ cm}", r"5\,\mathrm{m}", r"5 \text{ cm}^2", "5 km/h", "5cm", "5 square feet"),
    *("5 apples", r"5 \text{ red marbles}", "5 people", "5 years old", "5 cups of flour", "$5"),
    *(r"\$5.00", "5%", r"5^\circ", "x = 5", "2 + 3 = 5", "**5**", "5 dollars per day", "5个"),
    *("about 5", "€5", r"5 \text{ m/s}^2"),
    *(r"\$5 \text{ profit}", r"5 \text{ left}", "5 cattle", r"5^\circ \text{C}", "5°F", "5th"),
    *(
        r"5 \text{ kN}",
        r"5 \text{ MeV}",
        "5 rpm",
        "5 RMB",
        "Rs. 5",
        "5千克",
        "5 o'clock",
        "5 Äpfel",
    ),
]


@pytest.mark.parametrize("form", [r"\boxed{%s}", "#### %s", "The answer is %s."])
def test_a_unit_leaves_a_number_right(form):
    unpaid = [text for text in SAME_VALUES if not compute_score("", form % text, 5)]
    assert unpaid == []


CHANGED = [
    *("6 = 5", "2 + 2 = 5", "x = 6 = 5", "2^3 = 5", r"\sqrt{4} = 5", "5 abc", "5 k", "5 theta"),
    *(r"5 \text{ times two}", r"5 \text{ twice}", r"5 \text{ quadrupled}", r"5 \text{ fails}"),
    *(r"5 \text{ to the second power}", "5的平方", "(A) 5 or (B) 6", "She does not have 5 eggs"),
    *("She has 5 or 6 eggs", "She has 5 million eggs", "She has more than 5 eggs"),
]


@pytest.mark.parametrize("form", [r"\boxed{%s}", "#### %s", "<answer>%s</answer>"])
def test_a_false_equation_or_an_operation_in_words_earns_nothing(form):
    assert [text for text in CHANGED if compute_score("", form % text, 5)] == []


@pytest.mark.parametrize("form", ["#### %s", "<answer>%s</answer>", "**Final Answer:** %s"])
def test_a_whole_sentence_may_give_the_answer(form):
    sentences = ["Janet makes $5 every day.", "He made a profit of **$5**", "It takes 5 bolts"]
    assert [text for text in sentences if not compute_score("", form % text, 5)] == []


@pytest.mark.parametrize(
    ("answer", "label", "score"),
    [
        (r"\$1,000 + \$200 = \$1,200", 1200, 1),
        (r"\frac{1}{8} = 0.13", "0.13", 1),
        (r"\text{Area} = 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"P(\text{no heads}) = \frac{1}{2}", 0.5, 1),
        (r"f(n) = n \text{ for all } n", "f(n)=n", 1),
        (r"\textbf{(C)}\ 18", 18, 1),
        *((text, r"\textbf{(C)}\ 18", 1) for text in ("18", "C", r"\text{(C) } 18")),
        *((text, r"\textbf{(C)}\ 18", 0) for text in ("19", "D", r"\text{(D) } 18")),
        (r"18 \text{ miles per hour}", r"18 \text{ mph}", 1),
        (r"15 \text{ square centimeters}", r"15\mbox{ cm}^2", 1),
        (r"15 \text{ cm}^3", r"15\mbox{ cm}^2", 0),
        (r"2a \text{ cm}", "2a", 1),
        ("25 degrees Celsius", r"25^\circ \text{C}", 1),
        ("25°F", r"25^\circ \text{C}", 0),
        (r"\frac{mv^2}{2}", r"\frac{1}{2}mv^2", 1),
        *(("4", "4 July", 0), ("4 June", "4 July", 0), ("1", "1 apple", 1), ("1 2", 12, 0)),
        *(("52_9", "52_8", 0), ("nk", "kn", 1), ("-7", "($7)", 1), ("7", "($7)", 0)),
        *(("yes", True, 1), ("True", True, 1), ("yes", False, 0)),
        ("Ann", {"text": ["Ann"], "answer_start": [3]}, 1),
        ("3", {"text": ["Ann"], "answer_start": [3]}, 0),
        ("Bo", {"value": "Ann", "aliases": ["Bo"], "type": "WikipediaEntity"}, 1),
    ],
)
def test_answers_and_labels_as_published_sets_write_them(answer, label, score):
    assert compute_score("", rf"\boxed{{{answer}}}", label) == score


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("The sum of 3 and 4 is 7.", 1),
        ("3 + 4 = 7", 1),
        ("3+4=7\n\nI hope that this helps!", 1),
        ("The number of cats that do not purr is 7.", 1),
        ("She has **7** more apples than Tom.", 1),
        ("It takes 7 h, or a whole night.", 1),
        ("He earns $7/hour.", 1),
        ("3 + 4 = <<3+4=7>>7 eggs", 1),
        ("3 + 4 -> 7", 1),
        ("Sum: 7", 1),
        ("- 7 apples", 1),
        ("They need at least 7 buses.", 1),
        ("That leaves 7 T-shirts.", 1),
        ("She has 7, I think.", 1),
        ("The area is 7 cm^2.", 1),
        ("It must be at least 7.", 0),
        ("<answer>The sum is 7</answer>", 1),
        ("The answer is 7 because nothing is lost.", 1),
        ("<answer>The sum is not 7</answer>", 0),
        ("The answer is not 7.", 0),
        ("The answer isn't $7$.", 0),
        ("It cannot be equal to 7.", 0),
        ("I do not think the answer is 7.", 0),
        ("7 is not the answer.", 0),
        ("final-7", 0),
        ("What is 3 + 7?", 0),
    ],
)
def test_prose(response, score):
    assert compute_score("", response, 7) == score


@pytest.mark.parametrize(
    ("answer", "label", "score"),
    [
        *(("CAB", "ABC", 0), ("below", "elbow", 0), ("Arnold", "Roland", 0), ("on", "no", 0)),
        *(("Lee Ann", "Ann Lee", 0), ("C B A", "A B C", 0), ("Amy 5", "May 5", 0)),
        *((r"\text{dusty}", r"\text{study}", 0), ("(Amy, 2)", "(May, 2)", 0), ("DC", "CD", 0)),
        *(("zx", "xz", 1), ("2ba + c", "c + 2ab", 1), (r"\frac{hb}{2}", r"\frac{bh}{2}", 1)),
        *(("ann lee", "Ann Lee", 1), (r"\text{Yes}", "yes", 1), (r"x \cdot y", "xy", 1)),
        *(("5 cm", "5 centimeters", 1), ("5", r"5\text{ cm}", 1), ("5 km", "5 cm", 0)),
        *(
            ("3 dogs", "3 cats", 0),
            ("1 apple", 1, 1),
            ("1 half", 1, 0),
            ("not x = 1", 1, 0),
            ("2", "2h", 0),
            (r"2\sqrt{2} \text{ cm}", r"\sqrt{8}", 1),
        ),
        *(("250", "0,250", 0), ("0.25", "0,250", 1), ("2^{-2}", "0,250", 1), ("0,250", 250, 0)),
        *(("Bo Li", {"target": ["Ann", "Bo Li"]}, 1), ("Bo", '{"target": ["Bo"]}', 1)),
        *(("Cy", {"target": ["Ann"]}, 0), (r"50\%", "0.5", 1), (r"2\sin x", r"\sin(x) \cdot 2", 1)),
    ],
)
def test_letters_units_and_lists_in_a_label(answer, label, score):
    assert compute_score("", rf"\boxed{{{answer}}}", label) == score


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        *((text, "placeholder") for text in ("N/A", " n/a ", "proof", "?", float("nan"))),
        ("[{'instruction_id': ['punctuation:no_comma'], 'kwargs': [None]}]", "code"),
        ("['keywords:existence', 'change_case:capital']", "code"),
        ({"inputs": ["1"], "outputs": ["2"]}, "code"),
        ("def f(x):\n    return x", "code"),
        (["assert f(1) == 2"], "code"),
        (PROSE, "a proof"),
        ("Use a stack, and pop it at each bracket.", "prose"),
        ("The sum of 3 and 4 is 7.", "prose"),
        ("我们用反证法来证明这个命题" * 5, "a proof"),
        ({"target": []}, "empty"),
        *((text, "brackets") for text in ("(7)", "(1,200.50)")),
        (r"So \boxed{}", "empty"),
        ("1+" * 600 + "1", "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_label_that_no_answer_can_match_is_named(label, reason):
    assert reason in why_unfit(label)


@pytest.mark.parametrize(
    "label",
    [
        0,
        "none",
        "<",
        "[1, 2]",
        r"\{1, 2\}",
        "['a', 'b']",
        {"target": ["Ann Lee"]},
        ["n/a", "7"],
        PROSE + r"So \boxed{3}.",
        "all even numbers that are not divisible by three",
    ],
)
def test_any_other_label_is_matched_by_its_own_answer(label):
    assert why_unfit(label) is None
    assert compute_score("", as_answer(label), label) == 1


def test_strict_reads_no_prose():
    responses = [r"\boxed{4}", "#### 4", "The answer is 4", "4"]
    assert [compute_score("", text, 4, strict=True) for text in responses] == [1, 1, 0, 0]


def test_math_ends_on_any_text_and_any_thread(tmp_path):
    texts = [
        r"\boxed{9^{9^{9^{9}}}}",
        r"\boxed{" + "(" * 400 + "1" + ")" * 400 + "+1}",
        rf"\boxed{{__import__('os').mkdir('{tmp_path}/made')}}",
        *(piece * 300_000 for piece in (r"\boxed{", r"\(", "$1", "1,000", "the answer is ")),
    ]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(lambda text: compute_score("", text, "7"), texts)) == [0] * len(texts)
    assert not (tmp_path / "made").exists()


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K's labelled solutions")
def test_math_agrees_with_the_gsm8k_authors():
    agreements = []
    for line in (GSM8K / "labelled_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        label = row["ground_truth"].rpartition("A:")[2]
        for entry in (value for value in row.values() if isinstance(value, dict)):
            score = compute_score(solution_str=entry["solution"], ground_truth=label)
            agreements.append(score == entry["is_correct"])
    assert len(agreements) == 1600 and all(agreements)
