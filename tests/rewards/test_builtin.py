from decimal import Decimal
from fractions import Fraction
from random import Random

import pytest

from covey import InputError, data
from covey.rewards.answers import final_number
from covey.rewards.builtin import (
    answer_format,
    cosine,
    exact,
    number,
    overlong,
    repetition,
    think_format,
)
from tests import gsm8k
from tests.rewards.grading import grade, grader_of, groups_of

HALF = Fraction(1, 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # Where to look.
        (r"<answer>1</answer> <answer>2</answer> \boxed{3} #### 4 then 5", 2),
        (r"\boxed{2} \boxed{3} #### 4 then 5", 3),
        ("#### 3\n#### 4 apples in 2 bags\nand 5", 4),
        ("3, then 4, then 5.", 5),
        (r"<answer>\boxed{2} of 3</answer>", 2),
        ("<answer>3 + 4 = 7</answer>", 7),
        ("<answer>1</answer> <answer>2", 1),
        ("<answer>1 <answer>2</answer> 3</answer>", 2),
        ("7 <answer>no idea</answer>", None),
        (r"7 \boxed{\text{none}}", None),
        (r"\boxed{\text{about } 6 \text{ m}} 9", 6),
        (r"\boxed{1} \boxed{2", 1),
        (r"It goes in \boxed{}: 8", 8),
        ("#### Step 1\nWe get 9", 9),
        ("#### 1. Add them\nWe get 9", 9),
        ("#### **$12**.\n#### Notes\nSee page 3", 12),
        ("####\n-6 in 2 steps", -6),
        ("6 ####", 6),
        ("no digits", None),
        ("", None),
        # How to read it.
        ("$1,000.00", 1000),
        ("1,234,567.", 1234567),
        (r"1{,}000", 1000),
        (r"\$9,\!500", 9500),
        ("007", 7),
        ("50%", 50),
        ("It is .5", HALF),
        ("Hmm...5", 5),
        ("1e3", 1000),
        ("1e-05", Fraction(1, 100_000)),
        ("１２", 12),
        *[(text, -3) for text in ("-3", "−3", "x=-3", "(-3)", "-$3", "$-3", "**-3**", "答案是-3")],
        *[(text, 3) for text in ("- 3", "+3", "Left:\n- 3", "Out of 20, 3 are left")],
        *[(text, HALF) for text in ("1/2", "2 / 4", "0.50", r"\frac{1}{2}", r"\dfrac{2}{4}")],
        *[(text, -HALF) for text in ("-1/2", "1/-2", r"-\frac{1}{2}", r"\boxed{\frac{-1}{2}}")],
        *[(text, 5 * HALF) for text in ("2 1/2", r"2\frac{1}{2}")],
        ("$18/day", 18),
        ("1/0", None),
        (r"\boxed{- 3}", -3),
        ("x = - 3", -3),
        (r"\boxed{4.5 \times 10^{33}}", 45 * 10**32),
        ("2 x 10^-3", Fraction(1, 500)),
        ("$1.2 million", 1_200_000),
    ],
)
def test_the_final_number(text, expected):
    assert final_number(text) == expected


ORDINARY = r"""
    7 * 12 = 84 ¦ 7 x 12 = 84. ¦ 7 times 12 is 84 ¦ x = 84 ¦ **84** ¦ *84* ¦ **Answer:** 84 ¦ (84)
    84 \text{ dollars} ¦ \$84 ¦ $84$ ¦ \(84\) ¦ 84 cm^2 ¦ 84\text{ cm}^{2} ¦ 84 m² ¦ 84^\circ
    84°C ¦ 84\% ¦ 84kg ¦ 84th ¦ 84 km/h ¦ $84/hour ¦ 84 t-shirts ¦ an 84-page book ¦ It's 84!
    \textbf{84} ¦ \mathbf{84} ¦ \approx 84 ¦ ~84 ¦ 7 \times 12 = 84 ¦ 7*12 -> 84 ¦ Step 3: 84
    7*12 = <<7*12=84>>84 ¦ The answer is 84. ¦ f(3) = 84 ¦ \frac{168}{2} ¦ 答案是84个 ¦ "84"
    The sum of 80 and 4 is 84. ¦ 7 m * 12 m = 84 m^2 ¦ 84, as expected ¦ 84 - that is all
"""
LARGER = r"""
    \sqrt{2} ¦ \sqrt2 ¦ sqrt(2) ¦ √2 ¦ 4\sqrt{13} ¦ \sqrt[3]{2} ¦ 10^{6} ¦ 10^6 ¦ 2**3 ¦ 2^n ¦ x^2
    e^{-2} ¦ 5² ¦ 10⁻³ ¦ 2½ ¦ (4, 2) ¦ (4,2) ¦ (1,200) ¦ (x, 2) ¦ (2, y) ¦ [0, 1) ¦ [0,100] ¦ 3, 4
    (-\infty, 3] ¦ [3, \infty) ¦ \{3\} ¦ 3 or 4 ¦ 3 \text{ or } 4 ¦ 3 and 4 ¦ 3; 4
    x = 3 or x = 4 ¦ x = 3, y = 4 ¦ 3 cats or 4 cats ¦ 2\pi ¦ 2 \pi ¦ 2π ¦ 2 pi ¦ 2x ¦ 2 x
    B12 ¦ 3 to 4 ¦ 2xy ¦ 3i ¦ 1,2,3 ¦ 5 choose 2 ¦ 20% of 50
    2(x+1) ¦ 2(3) ¦ 5k ¦ 1:2 ¦ 3 : 4 ¦ 3:45 ¦ 4:30 p.m. ¦ 3 out of 4 ¦ \frac{\pi}{2} ¦ \frac{2}{x}
    \pi/2 ¦ 2/x ¦ \frac{1}{2}x ¦ 3+4 ¦ 3 + 4 ¦ 10-3 ¦ 10 - 3 ¦ 10 -3 ¦ (10)-3 ¦ x-3 ¦ x + 3 ¦ 3 - x
    7 * 12 ¦ 7 x 12 ¦ 7 \cdot 12 ¦ 7 times 12 ¦ \pm 3 ¦ ±3 ¦ 1 \pm \sqrt{2} ¦ x > 3 ¦ x \le 3
    x >= 3 ¦ x \neq 3 ¦ 3 < x ¦ 2,5 ¦ 12,3456 ¦ 1.000,5 ¦ 1.2.3 ¦ 1/2/2020 ¦ 101_2 ¦ a_{1} ¦ H2O
    0.\overline{3} ¦ 0.333... ¦ \log 2 ¦ \sin(30^\circ) ¦ f(3) ¦ |-3| ¦ -(3) ¦ \binom{5}{2} ¦ 5万
    \begin{pmatrix} 3 \\ 4 \end{pmatrix} ¦ 3 hours 20 minutes ¦ 5 squared ¦ negative 5 ¦ not 5
    y = 2x + 3 ¦ 5 and a half ¦ 2 thirds ¦ 3 \pmod{7} ¦ 5 \text{ cm} + 3 \text{ cm} ¦ $5!$
"""


def listed(table):
    return [text.strip() for line in table.strip().splitlines() for text in line.split("¦")]


def test_an_ordinary_number_is_read_as_a_reply_and_as_a_gold_answer():
    frames = ["{}", r"So \boxed{{{}}}.", "<answer>{}</answer>", "Take 3 of them.\n{}\nDone."]
    texts = [frame.format(text) for text in listed(ORDINARY) for frame in frames]
    assert [text for text in texts if number(text, "84") != 1] == []
    assert [text for text in listed(ORDINARY) if number("84", text) != 1] == []


def test_no_number_is_read_out_of_a_larger_expression():
    frames = ["{}", r"\boxed{{{}}}", "<answer>{}</answer>", "Try 9. It is {}.", "9\n#### {}"]
    texts = [frame.format(text) for text in listed(LARGER) for frame in frames]
    for text in ["5!", "2x + y = 5", "x^2 + y^2 = 25"]:
        texts += [frame.format(text) for frame in frames[:3]]
    texts += [r"\boxed{3} or \boxed{4}", r"$\boxed{3}$, $\boxed{4}$", "<answer>3\n4</answer>"]
    assert [text for text in texts if final_number(text) is not None] == []
    assert [text for text in texts if number("1", text) is not None] == []


SENTENCES = r"""
    After 5 days, Tom has 18 apples. ¦ In 3 years, Tom will be 18. ¦ He needs at least 18 boxes.
    Janet sells 9 eggs and makes $18. ¦ \[ T = a + b = 18 \] ¦ a+b=18 ¦ P = 2l + 2w = 18
    Answer - 18 ¦ Final answer – 18 ¦ **Total cost** - $18 ¦ |Total|18| ¦ The area is 18 cm$^2$.
    The price rose by 20% to $18. ¦ It grew from 10 to 18. ¦ That is 1.5 feet (18 inches).
    The probability is 9/50, or 18%. ¦ 0.3 hours, or 18 minutes ¦ Y = 54/3 or Y = 18 ¦ 1.5 dozen
    Everything else costs $18. ¦ 2x = 36, so Tom has 18.
"""
NOT_18 = r"""
    Answer: 5 (or 18) ¦ 17 apples, or possibly 18 ¦ It is half of 18. ¦ 2 to the power 18
    The answer isn't 18. ¦ It cannot be 18. ¦ It is at least 18. ¦ 18 dozen ¦ 18 quadrillion
    18 sextillion ¦ 17 is my guess, else it is 18 ¦ 17, maybe 18 ¦ It is 17, or it could be 18.
    1/4, or 18% ¦ 2 hours (18 minutes) ¦ 17 rather than 18 ¦ twice 18 ¦ The low was - 18
    Profit = sales - 18 ¦ 1 + 18 or 18
"""


@pytest.mark.parametrize(("table", "score"), [(SENTENCES, 1), (NOT_18, 0)], ids=["right", "wrong"])
def test_a_sentence_is_paid_only_if_it_gives_the_number(table, score):
    frames = ["{}", "<answer>{}</answer>"]
    texts = [frame.format(text) for text in listed(table) for frame in frames]
    assert [text for text in texts if number(text, "18") != score] == []


@pytest.mark.parametrize(
    ("gold", "score"),
    [
        ("3 + 4 = 7\n\nSo, Tom has 7 apples.", 1),
        ("Tom had 3 apples and got 4 more, so he has 7 apples.", 1),
        ("First 3 + 4 = 7.\nTherefore, the 2 boys have 7 apples.", 1),
        ("3 * 6 = 18. So Tom has 18 apples after 7 days.", None),
        ("3 cats and 7 dogs", None),
        ("x + y = 7", None),
    ],
)
def test_a_worked_solution_is_a_gold_answer_if_its_ending_gives_one_number(gold, score):
    assert number("7", gold) == score


@pytest.mark.parametrize("name", ["exact", "cosine"])
@pytest.mark.parametrize("words", ["", "Calling."])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ('{"name":"a","arguments":{}}', '{"arguments": {}, "name": "a"}', '{"name":"b"}'),
        ("<function=a></function>", "<function=a></function>", "<function=b></function>"),
    ],
)
def test_the_tool_calls_of_a_gold_answer_are_compared(name, words, gold, right, wrong):
    gold, right, wrong = (f"{words}<tool_call>{call}</tool_call>" for call in (gold, right, wrong))
    replies = [right, f"<think>{wrong}</think>{right}", wrong, words, f"<think>{right}"]
    rewards = grade(grader_of(name), groups_of([{"prompt": "Q", "answer": gold}], replies))
    assert [reward > 0 for reward in rewards] == [True, True, False, False, False]
    assert exact("", gold, completion=right, completion_reasoning=right) == 0


@pytest.mark.parametrize("name", ["number", "cosine"])
@pytest.mark.parametrize(
    "gold",
    [r"3\sqrt{13}", "(3, 2)", r"\pi", "June 20", "2 + 2 = 4, so the answer is B", "4\n#### x"],
)
def test_a_gold_answer_that_is_not_one_number_is_refused_naming_math(name, gold):
    rows = data.load([{"prompt": "Q", "answer": each} for each in ("7", gold)], "data.train")
    with pytest.raises(InputError, match=r"^row 2: .*not one number.*'math'"):
        grader_of(name).check(rows)
    grader_of("cosine", options={"by": "exact"}).check(rows)


@pytest.mark.parametrize("name", ["number", "exact", "cosine", "answer_format", "think_format"])
def test_only_what_follows_the_reasoning_is_graded(name):
    replies = [
        "<think>Use <answer> tags: \\boxed{5}?</think>\n<answer>7</answer>",
        "<think><answer>7</answer></think>I give up.",
        "<think>Perhaps <answer>7</answer>",
    ]
    row = {"prompt": "Q", "answer": "<think>Is it <answer>5</answer>?</think>7"}
    rewards = grade(grader_of(name), groups_of([row], replies))
    assert [reward > 0 for reward in rewards] == [True, False, False]


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("5 centimetres", "5 cm", 1),
        ("5", "5 cm", 1),
        ("5 m", "5 cm", 0),
        ("It is $1,000.00", "Add 2 and 3.\n#### 1000", 1),
        ("0.5", "1/2", 1),
        ("-0", "0", 1),
        ("0.333", "1/3", 0),
        ("-3", "3", 0),
        ("9007199254740993", "9007199254740992", 0),
        ("nothing", "0", 0),
        ("nothing", "nothing", None),
        ("1", None, None),
    ],
)
def test_numbers_compare_exactly(completion, answer, score):
    assert number(completion, answer) == score


def test_every_gsm8k_solution_is_right_and_wrong_once_changed():
    rows = gsm8k.rows("train") + gsm8k.rows("test")
    assert len(rows) == 8792
    for row in rows:
        solution = row["answer"]
        working, typed = solution.split("#### ")
        gold = int(typed.replace(",", ""))
        assert number(solution, solution) == 1, row
        for ending in ["#### {}", "So the answer is {}.", r"$\boxed{{{}}}$", "<answer>{}</answer>"]:
            assert number(working + ending.format(typed), str(gold)) == 1, row
            assert number(working + ending.format(gold + 1), solution) == 0, row


def test_any_number_in_any_dress_reads_as_itself():
    random = Random(0)
    frames = ["So {}.", "#### {}\nIn 3 steps", r"\boxed{{{}}} 4", "<answer> {} </answer> 5"]
    for _ in range(3000):
        value = Decimal(random.randint(-(10**12), 10**12)).scaleb(-random.randint(0, 14))
        digits = format(abs(value), random.choice(["f", ",f"]))
        sign = random.choice("-−") if value < 0 else ""
        written = sign + random.choice(["", "$", r"\$", "€"]) + digits
        text = "First 10-3 = 7. " + random.choice(frames).format(written)
        assert final_number(text) == Fraction(value), text


PIECES = [
    *["<think>", "</think>", "a "],
    *["<answer>", "</answer>", r"\boxed{", r"\frac{", "{", "}", "####", "#", "{,}", "\\", "$"],
    *["0", "1", "999", "²", "٣", ",", ",000", ".", "/", "-", "−", "e", " ", "\n", "\0", "\ud83d"],
]


def test_no_text_crashes_a_reward():
    random = Random(0)
    for _ in range(4000):
        text = "".join(random.choices(PIECES, k=random.randint(0, 12)))
        assert number(text, "1") in (0, 1)
        assert number("1", text) in (0, 1, None)
        assert {answer_format(text), think_format(text, True), exact(text, "1")} <= {0, 1}
        assert "think>" in text or exact(text, text) in (1, None)
        assert -1 < repetition(text) <= 0
        assert -0.5 <= cosine(text, [text, "1"], text.encode(errors="ignore"), 20) <= 1


@pytest.mark.parametrize(
    "unit",
    [*PIECES, r"\boxed{1}", "1 ", "1/", "1.", "#### ", "9^", r"\boxed ", r"\boxed{1},", "<<", "*1"],
    ids=ascii,
)
def test_a_long_run_of_anything_is_scored(unit):
    # Quadratic work on 100,000 repeats would not end in the time that anyone waits for a test.
    assert number(unit * 100_000 + "1. x", "0.125") == 0
    text = unit * 100_000
    assert answer_format(text) == think_format(text, True) == exact(text, "0.125") == 0
    assert -1 < repetition(text) <= 0


def test_deep_boxes_and_huge_numbers_are_scored():
    assert number(r"\boxed{" * 100_000 + "7" + "}" * 100_000, "7") == 1
    assert number("9" * 1_000_000, "9") == 0
    assert number("1e999999999", "1") == 0


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<answer>4</answer>", 1),
        ("Working.\n<answer>\n4\n</answer>\nDone.", 1),
        ("4", 0),
        ("<answer>4", 0),
        ("</answer>4<answer>", 0),
        ("<answer>4</answer></answer>", 0),
        ("<answer><answer>4</answer>", 0),
        ("<answer>4</answer><answer>4</answer>", 0),
    ],
)
def test_answer_format(text, score):
    assert answer_format(text) == score


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (" PARIS\n", "paris", 1),
        ("Not Rome. <answer> Paris </answer>", " Paris", 1),
        ("Straße", "STRASSE", 1),
        ("It is Paris", "Paris", 0),
        ("<answer></answer>Paris", "Paris", 0),
        ("7", "007", 0),
        ("1.1", "1.10", 0),
        ("42", 42.0, 1),
        ("42.0", 42.0, 1),
        ("4", 40.0, 0),
        ("0.00001", 1e-5, 1),
        ("nyc", ["New York", "NYC"], 1),
        ("None", None, None),
    ],
)
def test_exact(completion, answer, score):
    assert exact(completion, answer) == score


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<think>a < b</think><answer>4</answer>", 1),
        (" <think>\na\n</think>\n<answer>4</answer>\n", 1),
        ("So <think>a</think><answer>4</answer>", 0),
        ("<think>a</think> so <answer>4</answer>", 0),
        ("<think>a</think><answer>4</answer>.", 0),
        ("<answer>4</answer><think>a</think>", 0),
        ("<think><answer>3</answer></think><answer>4</answer>", 1),
        ("<think>a</think><answer>3</answer><answer>4</answer>", 0),
        ("<answer>4</answer>", 0),
        ("<think>a</think>", 0),
    ],
)
def test_think_format(text, score):
    groups = groups_of([{"prompt": "Q"}], [text])
    assert grade(grader_of("think_format"), groups) == [score]


@pytest.mark.parametrize(
    ("length", "right", "wrong"),
    [(0, 1, -0.5), (20, 0.875, -0.375), (30, 0.75, -0.25), (60, 0.5, 0), (90, 0.5, 0)],
)
def test_cosine(length, right, wrong):
    def score(completion, answer, **options):
        return cosine(completion, answer, [0] * length, 60, **options)

    assert [score("So 4.", "4"), score("paris", "Paris")] == pytest.approx([right] * 2)
    assert [score("So 5.", "4"), score("CO2", "H2O", by="exact")] == pytest.approx([wrong] * 2)
    assert score("4", None) is None


@pytest.mark.parametrize(
    ("text", "score"),
    [("", 0), ("a a", 0), ("a b c d", 0), ("A b c\na b c", -1 / 4), ("a a a a a", -2 / 3)],
)
def test_repetition(text, score):
    assert repetition(text) == pytest.approx(score)


def test_overlong():
    lengths = [0, 60, 70, 80, 90, 100, 120]
    assert [overlong([0] * n, 100, 40) for n in lengths] == [0, 0, -0.25, -0.5, -0.75, -1, -1]
    assert [overlong([0] * n, 100) for n in lengths] == [0, 0, 0, 0, -0.5, -1, -1]
    assert overlong([0], 1) == -1
