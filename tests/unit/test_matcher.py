"""The answer matcher of the accuracy reward, validation, `eval --benchmark custom` and `annotate`."""

import time
import unicodedata
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointrft.config.reward import AccuracyRule
from pointrft.data.records import Example
from pointrft.scoring.answers import Label, match_relaxed
from pointrft.scoring.matcher import AnswerMatcher, get_answer_key
from tests.support import read_jsonl

EQUAL_PAIRS = [
    ("0", "0.0"),
    ("2500", "2,500"),
    ("2\u202f500", "2500.00"),
    ("2.5e3", "2500"),
    ("2.5 million", "2,500,000"),
    ("30%", "30"),
    ("30 %", "30 percent"),
    ("0.3", "30%"),
    ("0.07", "7%"),
    ("No.", "no"),
    ("True", "yes"),
    ("−8", "-8"),
    ("-$8", "$-8"),
    ("８", "8"),  # noqa: RUF001
    ("eight", "8"),
    ("NaN", "nan"),
    (unicodedata.normalize("NFD", "São Tomé"), "são  tomé"),
    ("Côte d\u2019Ivoire", "Côte d'Ivoire"),
    ("40", "40°"),
    (r"40^\circ", "40 degrees"),
    ("9", "9km"),
    ("9 cm²", "9 square centimeters"),
    (r"9 \text{ cm}", "9cm"),
    ("$15", "15"),
    ("$15", "15 dollars"),
    ("1,000 apples", "1000 apples"),
    ("4", "<think>2 + 2</think><answer> 4 </answer>"),
    ("**4**", r"$\boxed{4}$"),
    ("0.25", "1/4"),
    ("1½", r"\frac{3}{2}"),
    ("[2003, 2009]", "[2003,2009]"),
    ("(B)", "B"),
    ("Option C", "c)"),
    ("$2.5M", "2,500,000"),
]
UNEQUAL_PAIRS = [
    ("", "5"),
    (".", "5"),
    ("nan", "5"),
    ("-3", "3"),
    ("2010", "2019.0"),
    ("6 m", "6cm"),
    ("6 cm²", "6 cm"),
    ("€12", "$12"),
    ("45%", "$45"),
    ("0.45%", "45%"),
    ("5 or 6", "5"),
    ("5, 6", "5"),
    ("5-6", "5"),
    ("5 million", "5"),
    ("5 dozen", "5"),
    ("5M", "5"),
    ("5M", "5 meters"),
    ("(B)", "C"),
    (r"5 \text{ or more}", "5"),
    ("not 5", "5"),
    (">5", "5"),
    ("5!", "5"),
    ("2x", "2"),
    ("2²", "22"),
    ("1½", "11/2"),
    ("1,5", "15"),
    ("1,5", "1.5"),
    ("6 cm", "60 mm"),
    ("5 apples", "5"),
    ("1990s", "1990"),
    ("3 May", "3"),
    ("20 March", "21 March"),
    ("2019/20", "2020/21"),
    ("10:30", "10"),
    ("0.0000001", "0.0000002"),
    ("12345678901234567890 apples", "12345678901234567891 apples"),
    ("Cote", "Côte"),
    ("listen", "silent"),
    ("1/0", "1"),
]
NORMALIZING_RULES = [AccuracyRule.AUTO, AccuracyRule.RELAXED, AccuracyRule.MATH]


def matches(answer, label, rule=AccuracyRule.AUTO, **label_fields):
    return AnswerMatcher(rule).matches_label(answer, Label(label, **label_fields))


@pytest.mark.parametrize("rule", NORMALIZING_RULES)
def test_other_spellings_of_the_label_are_correct(rule):
    pairs = [*EQUAL_PAIRS, *(pair[::-1] for pair in EQUAL_PAIRS)]
    assert [pair for pair in pairs if not matches(*pair, rule)] == []


@pytest.mark.parametrize("rule", NORMALIZING_RULES)
def test_no_rule_accepts_a_wrong_answer(rule):
    pairs = [*UNEQUAL_PAIRS, *(pair[::-1] for pair in UNEQUAL_PAIRS)]
    assert [pair for pair in pairs if matches(*pair, rule)] == []


def test_recorded_cases(shared_data):
    cases = read_jsonl(shared_data.parent / "cases" / "answers.jsonl")
    assert [matches(case["prediction"], case["answer"]) for case in cases] == [c["expected"] for c in cases]


@pytest.mark.parametrize(
    ("rule", "dataset", "answer", "label", "expected"),
    [
        ("auto", "", "58", "60", False),
        ("auto", "superclevr", "58", "60", False),
        ("auto", "chartqa", "58", "60", True),
        ("auto", "plotqa", "58%", "60", True),
        ("auto", "chartqa", "2010", "2011", False),
        ("auto", "tabmwp", "0.333", "1/3", True),
        ("auto", "", "0.333", "1/3", False),
        ("exact", "chartqa", "58", "60", False),
        ("relaxed", "", "63", "60", True),
        ("relaxed", "", "63.01", "60", False),
        ("math", "", "58", "60", False),
    ],
)
def test_tolerance_follows_the_rule_and_the_data_set(rule, dataset, answer, label, expected):
    example = Example("", (), "q", label, dataset=dataset)
    assert AnswerMatcher(AccuracyRule(rule)).is_correct(answer, example) is expected


@pytest.mark.parametrize(
    ("answer", "label", "expected"),
    [
        (r"\sqrt{12}", r"2 \sqrt { 3 }", True),
        (r"\frac{\pi}{2}", r"0.5\pi", True),
        ("(x+1)^2", "x^2+2x+1", True),
        ("x = 5", "5", True),
        ("2x", "x+x", True),
        (r"\sqrt{13}", r"2\sqrt{3}", False),
        (r"2\pi", "2", False),
        ("(1, 2)", "(2, 1)", False),
        (r"\frac{1}{", "1", False),
        ("5} or {6", "5", False),
    ],
)
def test_math_rule_compares_expressions(answer, label, expected):
    assert matches(answer, label, AccuracyRule.MATH) is expected
    assert not matches(answer, label, AccuracyRule.EXACT)


@pytest.mark.parametrize(
    ("answers", "choices", "expected"),
    [
        (["B", "(B)", "b.", "B)", "Option B", "blue", "Blue.", "B. blue", "(B) blue"], ("red", "blue"), True),
        (["A", "C", "red", "B. red", "A. blue", "B or A", "(B) or (A)", "B, A"], ("red", "blue"), False),
        (["60", "60.0", "B"], ("58", "60"), True),
        (["58", "59"], ("58", "60"), False),
        (["6 cm"], ("6 m", "6 cm"), True),
        (["6"], ("6 m", "6 cm"), False),
        (["B"], ("B", "A"), True),
        (["A"], ("B", "A"), False),
    ],
)
def test_a_choice_is_named_by_its_letter_or_text(answers, choices, expected):
    example = Example("", (), "q", "B", choices=choices, dataset="chartqa")
    assert [answer for answer in answers if AnswerMatcher().is_correct(answer, example) != expected] == []


def test_any_of_several_answers_is_correct():
    cities = Example("", (), "q", "NYC", other_answers=("New York",))
    options = Example("", (), "q", "A", choices=("x", "y", "z"), other_answers=("C",))
    assert [AnswerMatcher().is_correct(a, cities) for a in ("nyc", "New York.", "York")] == [
        True,
        True,
        False,
    ]
    assert [AnswerMatcher().is_correct(a, options) for a in ("A", "B", "z")] == [True, False, True]


def test_the_unit_of_a_row_may_be_omitted():
    assert matches("7 stickers", "7", unit="stickers") and not matches("7 stickers", "7")


ANSWER_TEXTS = st.text("0123456789.,/$%-+eE()ABab −²\\{}\n", max_size=10)


@given(ANSWER_TEXTS.filter(str.strip), ANSWER_TEXTS.filter(str.strip), st.booleans())
def test_without_normalization_the_relaxed_rule_is_the_papers(answer, label, exact_years):
    matcher = AnswerMatcher(AccuracyRule.RELAXED, exact_years, normalize=False)
    for text in (answer, label, f"{label}."):
        assert matcher.matches_label(text, Label(label)) == match_relaxed(text, label, exact_years)


def test_without_normalization_a_choice_is_its_bare_letter():
    matcher, example = AnswerMatcher(normalize=False), Example("", (), "q", "B", choices=("red", "blue"))
    assert [matcher.is_correct(answer, example) for answer in ("b", "(B)", "blue")] == [True, False, False]


@given(ANSWER_TEXTS.filter(str.strip), ANSWER_TEXTS.filter(str.strip))
def test_exact_matching_is_reflexive_and_symmetric(first, second):
    assert matches(first, first) and matches(first, second) == matches(second, first)


@given(st.integers(-(10**20), 10**20), st.integers(-3, 3), st.sampled_from(["{}", "{:,}", "{}.0", "{} kg"]))
def test_integers_match_only_if_equal(value, offset, template):
    assert matches(template.format(value + offset), str(value)) == (offset == 0)


@given(st.integers(3000, 10**6), st.integers(-(10**5), 10**5))
def test_relaxed_tolerance_is_five_percent_of_the_label(label, offset):
    expected = Fraction(abs(offset), label) <= Fraction(1, 20)
    assert matches(f"{label + offset:,}", str(label), AccuracyRule.RELAXED) == expected


def test_answer_keys_group_spellings():
    assert len({get_answer_key(answer) for answer in ("1,000", "1000.0", "1e3", "1001", "Yes.", "yes")}) == 3
    assert get_answer_key("(B)", ("red", "blue")) == get_answer_key("Blue", ("red", "blue"))


@pytest.mark.parametrize("unit", ["9", "<answer>", "\\boxed{", "\\text{", "$", "1,", "a ", "\\frac{1", "²"])
def test_long_answers_take_linear_time(unit):
    start = time.process_time()
    assert not matches(unit * 50_000, "5") and not matches(unit * 50_000, "5", choices=("4", "5"))
    assert time.process_time() - start < 2
