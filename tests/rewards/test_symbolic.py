from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from covey.errors import InputError
from covey.rewards import registry
from covey.rewards.builtin import number
from covey.rewards.symbolic import Math
from tests.rewards.grading import grade, grader_of, groups_of

CASES = [
    (r"So it is $\boxed{\frac{2}{4}}$.", "0.5", 1),
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", 1),
    (r"We try 3. <answer>\sqrt{8}</answer> Not 5.", r"2\sqrt{2}", 1),
    ("The answer is 72.", "48 + 24 = 72 clips, in 2 months.\n#### 72", 1),
    ("It is 1,000 dollars", "1000", 1),
    ("1 + 2x", "2x + 1", 1),
    (r"\boxed{\{2, 1\}}", r"The roots are $\boxed{\{1, 2\}}$.", 1),
    (r"\boxed{3}", ["2", "3"], 1),
    (r"\boxed{1}", "2x + 1", 0),
    (r"\boxed{2}", r"\sqrt{2}", 0),
    ("I do not know", "4", 0),
    ("", "4", 0),
    (r"<think>Perhaps \boxed{5}. No.</think>The answer is 7.", "7", 1),
    (r"<think>Perhaps \boxed{5}. No.</think>The answer is 7.", "5", 0),
    (r"<think>Perhaps \boxed{7}, but", "7", 0),
    ("**Answer:**\n\n1. Add 3 and 4 to get 7.\n2. Double it to get 14.", "14", 1),
    ("**Answer:**\n\n1. Add 3 and 4 to get 7.\n2. Double it to get 14.", "1", 0),
    ("Answer: x = 18\n\nCheck: 18/2 = 9", "18", 1),
]
RIGHT = r"""
    \boxed{4.5 \times 10^{33}} ¦ 4.5e33
    4500000000000000000000000000000000 ¦ 4.5e+33
    \boxed{0.00001} ¦ 1e-05
    So it comes to 2.5E-7 metres. ¦ \frac{1}{4000000}
    0.333333 ¦ \frac13
    3.333333e-9 ¦ \frac{1}{300000000}
    0.3 ¦ 0.30000000000000004
    (1.414214, 0.5) ¦ (\sqrt{2}, \frac{1}{2})
    0.1x ¦ \frac{x}{10}
    \sqrt{2} + \sqrt{3} ¦ \sqrt{5 + 2\sqrt{6}}
    \boxed{18 \text{ dollars}} ¦ \$18
    \boxed{AB = 5} ¦ 5
    7 * 12 = 84 ¦ 84
    The answer is about 5. So the answer is correct. ¦ 5
    -3.333333e-9 ¦ -\frac{1}{300000000}
    18 apples ¦ 18
    Answer: 3 + 4 = 7. Then 7 * 2 = 14. ¦ 14
    **Answer:** Mr. Smith pays $18. ¦ 18
    **Answer:** 5 workers need 18 days. ¦ 18
    Answer: 18 apples in 3 bags ¦ 18
    Answer - 18 ¦ 18
    Thus $m + n = 18$. ¦ 18
    \boxed{\frac{a}{b} = 2} ¦ 2
    \boxed{f'(x) = 2x} ¦ 2x
    \boxed{\frac{dy}{dx} = 2x} ¦ 2x
    The area is 18 cm$^2$. ¦ 18
    The area is $18\pi$ cm$^2$. ¦ 18\pi
    The answer is (B) 18. ¦ 18
    The answer is (B) 18. ¦ B
    2x^2 + 2 = 0 ¦ x^2 = -1
    2, 1, 1 ¦ 1,1,2
    x^2 + c ¦ x^2 + C
    \boxed{b} ¦ B
    \boxed{25\pi \text{ cm}^2} ¦ 25\pi
    90 ¦ 90^\circ
    50\% ¦ 50
    We find that it is 50%. ¦ 0.5
    \boxed{x = 5} ¦ 5
    The answer is 5, because 2 + 3 make it. ¦ 5
    **Answer:** 2\sqrt{3} ¦ \sqrt{12}
    The final answer is $\frac{1}{2}$. I hope it is correct. ¦ 0.5
    So the roots are $2$ and $1$. ¦ 1, 2
    $\boxed{2}$ and $\boxed{1}$ ¦ 1, 2
    It costs $5 now and then $6. ¦ 6
    Hence \(x^2 - 1\) is left. ¦ (x - 1)(x + 1)
    (1, 2] ¦ 1 < x \le 2
    2x - y + 1 = 0 ¦ y = 2x + 1
    0.\overline{3} ¦ \frac{1}{3}
    2(3) ¦ 6
    \log_2(8) ¦ 3
    5 \text{ million} ¦ 5000000
    \boxed{\text{Evelyn}} ¦ evelyn
    \boxed{\text{no solution}} ¦ No solution
    \boxed{B} ¦ \text{(B)}
    10{,}000 ¦ 10,\!000
    \begin{pmatrix} 0.5 \\ 1 \end{pmatrix} ¦ \begin{pmatrix} 1/2 \\ 1 \end{pmatrix}
"""
WRONG = r"""
    \boxed{3e2} ¦ 2e3
    0.0000001 ¦ 0.0000002
    0.0000001 ¦ 0
    1.0000001 ¦ 1
    0.333 ¦ \frac13
    1234567001 ¦ 1.234567e9
    9007199254740993 ¦ 9007199254740992.0
    \frac{1}{2004!} ¦ \frac{1}{2006!}
    x = 0.0000001 ¦ x = 0.0000002
    (1, 0.0000001, 2) ¦ (1, 0.0000002, 2)
    1e-20 x ¦ 2e-20 x
    The answer is 2x + 1. ¦ 2
    The answer is 2\sqrt{3} ¦ 2
    The answer is 3 or 4. ¦ 3
    The answer is 3 or 4. ¦ 4
    \boxed{3} or \boxed{4} ¦ 4
    We get $7$, so \boxed{\frac{}{?}} ¦ 7
    The final answer is $5$. I hope it is correct. No: \boxed{6} ¦ 5
    \boxed{2x = 10} ¦ 10
    3t ¦ 3
    Answer: 3 + 4 = 7. Then 7 * 2 = 14. ¦ 7
    Answer: $3 + 4 = 7$, so twice that is $14$. ¦ 7
    **Answer:** 5 workers need 18 days. ¦ 5
    The answer is (B) 18 or (C) 19. ¦ B
    x^2=-1 ¦ x^2=-4
    1,1 ¦ 1
    1, 1, 2 ¦ 1, 2, 2
    2R ¦ 2r
    x >= 3 ¦ 3
    -x = 3 ¦ 3
    5\text{ cm} + 3\text{ cm} ¦ 5
    5\text{ m} ¦ 5\text{ cm}
    5 \text{ million} ¦ 5
    0.\overline{3} ¦ 0
    2(3) ¦ 5
    2 3 ¦ 5
    101_2 ¦ 101_3
    3:45 ¦ 1:15
    4:30 \text{ a.m.} ¦ 4:30 \text{ p.m.}
    listen ¦ silent
    R - r ¦ r - R
    (1, 2) ¦ \{1, 2\}
    \{1, 2\} ¦ (1, 2)
    (3, 2] ¦ (5, 4]
    2\binom{3}{1} ¦ 5
    f'(x) ¦ f(x)
    1, 2, \ldots ¦ 1, 2
    10^7 + 0.123456 ¦ 10^7 + 3.123456
    3 ¦ All real numbers except 3
"""


@pytest.mark.parametrize(("table", "score"), [(RIGHT, 1), (WRONG, 0)], ids=["right", "wrong"])
def test_pairs_of_a_reply_and_a_gold_answer(table, score):
    pytest.importorskip("math_verify")
    math = Math()
    pairs = [line.strip().split(" ¦ ") for line in table.strip().splitlines()]
    assert [pair for pair in pairs if math(*pair) != score] == []


FORMS = r"""
    A.B ¦ -A.B ¦ A.Be-9 ¦ A.Be30 ¦ A.B\% ¦ \frac{A}{B} ¦ -\frac{A}{B} ¦ A\sqrt{B} ¦ A + \sqrt{B}
    \frac{A\pi}{B} ¦ A^{-B0} ¦ A^{B0} + 1 ¦ A^{B0} ¦ A + Bi ¦ Ax + B ¦ At + Bc ¦ x^A - B ¦ (A, B)
    [A, B0] ¦ (A, B0] ¦ (-\infty, A) \cup (B0, \infty) ¦ (A, B, 1) ¦ \{A, -B\} ¦ A \pm \sqrt{B}
    x < A.B ¦ x \ge A.B ¦ Ax + By = 1 ¦ A.\overline{B} ¦ \log_A B ¦ A\frac{1}{B} ¦ AB ¦ A0B_8
    \begin{pmatrix} A \\ B \end{pmatrix}
"""


def test_no_made_up_answer_is_paid_against_a_different_one():
    """Distinct primes make any two of these differ, so only the same answer may be paid."""
    pytest.importorskip("math_verify")
    math, random = Math(), Random(0)
    forms = [form.strip() for line in FORMS.strip().splitlines() for form in line.split("¦")]
    paid = []
    for form in forms:
        a, b, c = random.sample("2357", 3)
        gold = form.replace("A", a).replace("B", b)
        assert math(rf"So $\boxed{{\displaystyle {gold}}}$", gold) == 1, gold
        others = [(form, b, a), (form, a, c), (random.choice(forms), a, b), ("A", a, b)]
        for other in {f.replace("A", x).replace("B", y) for f, x, y in others} - {gold}:
            frame = random.choice([r"\boxed{{{}}}", "The answer is {}.", "So we get ${}$."])
            if math(frame.format(other), gold) or number(frame.format(other), gold):
                paid.append((other, gold))
    assert paid == []


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[math\]"'):
        grader_of("math")


def test_math_scores_the_same_on_any_thread():
    pytest.importorskip("math_verify")

    def scores():
        rows = [{"prompt": "Q", "answer": answer} for _, answer, _ in CASES]
        groups = groups_of(rows, *([completion] for completion, _, _ in CASES))
        return grade(grader_of("math", in_process=True), groups)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scores).result() == scores() == [score for _, _, score in CASES]


def test_a_tower_of_powers_and_a_flood_of_braces_are_scored():
    pytest.importorskip("math_verify")
    texts = ["9^9^9^9", r"\boxed{9^{9^{9^9}}}", "{" * 100_000, r"\boxed{4}"]
    with grader_of("math", timeout=1.5, concurrency=2) as grader, ThreadPoolExecutor(1) as thread:
        groups = groups_of([{"prompt": "Q", "answer": 4}], texts)
        assert thread.submit(grade, grader, groups).result() == [0, 0, 0, 1]


def test_no_text_crashes_math_or_runs_as_code(tmp_path):
    pytest.importorskip("math_verify")
    math, random = Math(), Random(0)
    pieces = [r"\boxed{", r"\frac", *"{}$()[]+-/=,.x12 \n\0\\", "<answer>", "</answer>", "\ud83d"]
    for _ in range(150):
        assert math("".join(random.choices(pieces, k=random.randint(0, 8))), "7") == 0
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for frame in ("{}", "${}$", r"\boxed{{{}}}", "The answer is 1+{}"):
        math(frame.format(code), frame.format(code))
    assert not (tmp_path / "ran").exists()
