"""Canonical forms of an answer: its normalized text, and the quantity that it states."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_MAX_QUANTITY_LENGTH = 200
_PUNCTUATION = str.maketrans("\u2212\u2010\u2011\u2013\u2044\u2018\u2019\u201c\u201d\u3002", "----/''\"\".")
# These three run before NFKC, which would turn "2²" into "22" and "1½" into "11/2".
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴-⁹]++")
_VULGAR_FRACTION = re.compile("(?<=[0-9])(?=[¼-¾⅐-⅞])")
_THIN_SEPARATOR = re.compile("(?<=[0-9])[\u00a0\u2009\u202f](?=[0-9]{3}(?![0-9]))")
# This runs before case folding, which would turn "5M" into five meters.
_MILLION_SUFFIX = re.compile(r"(?<=[0-9])M\Z")

_ANSWER_BLOCK = re.compile(r"<answer>((?:[^<]|<(?!/?answer>))*+)</answer>")
_BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+"
_ENCLOSURE = re.compile(
    rf"\\boxed\{{({_BRACED})\}}|\$\$?([^$]++)\$\$?|\\\(([^()]++)\\\)|\*\*([^*]++)\*\*|\"([^\"]++)\"|`([^`]++)`"
)
_MAX_ENCLOSURES = 4
_LATEX_REPLACEMENTS = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:text|textbf|mathrm)\{([^{}]*+)\}", r"\1"),
        (r"(?<![0-9])\\[dt]?frac\{(-?[0-9]++)\}\{([0-9]++)\}(?![0-9])", r"\1/\2"),
        (r"\^\\circ|\^\{\\circ\}", "°"),
        (r"\\([%$])", r"\1"),
        (r"\{,\}", ","),
        (r"\\[,; ]", " "),
    )
)

_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥₹]?) ?(?P<inner_sign>-?)"
    r"(?:(?:(?P<whole>[1-9][0-9]*+) )?(?P<fraction>(?:0|[1-9][0-9]*+)/[1-9][0-9]*+)"
    r"|(?P<decimal>(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})++|0|[1-9][0-9]*+)(?:\.[0-9]++)?|\.[0-9]++)"
    r"(?:e[-+]?[0-9]{1,3})?+))"
    r"(?: ?(?P<scale>thousand|million|billion|trillion)\b)?(?P<suffix>(?![0-9.,/]).*)"
)
_SCALES = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CARDINALS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty
"""
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_CARDINALS.split())}
# The spellings of one unit are joined by "|", and the first is canonical. Only these may be omitted from an
# answer or a label: any other suffix ("2x", "3 May", "5 dozen", "5 or 6") can change the meaning.
_UNIT_SPELLINGS = """
    %|percent|pct °|degree|degrees|deg °c °f rad|radian|radians
    $|dollar|dollars|usd €|euro|euros|eur £|gbp ¥|yen|yuan ₹|rupee|rupees ¢|cent|cents
    nm μm mm|millimeter|millimeters|millimetre|millimetres cm|centimeter|centimeters|centimetre|centimetres
    m|meter|meters|metre|metres km|kilometer|kilometers|kilometre|kilometres
    in|inch|inches ft|foot|feet yd|yard|yards mi|mile|miles px|pixel|pixels unit|units
    mg|milligram|milligrams g|gram|grams kg|kilogram|kilograms lb|lbs|pound|pounds oz|ounce|ounces
    ton|tons tonne|tonnes ml|milliliter|milliliters l|liter|liters|litre|litres gal|gallon|gallons
    ms s|sec|second|seconds min|minute|minutes h|hr|hrs|hour|hours day|days week|weeks month|months
    year|years mph km/h m/s m/s^2 hz khz mhz ghz kb mb gb tb v|volt|volts w|watt|watts kw kwh
    n|newton|newtons j|joule|joules kj kcal pa kpa mol ω|ohm|ohms people|person|persons
"""
_UNITS = {name: group.partition("|")[0] for group in _UNIT_SPELLINGS.split() for name in group.split("|")}
_UNITS |= {
    spelling: f"{unit}^{power}"
    for name, unit in _UNITS.items()
    if unit in ("mm", "cm", "m", "km", "in", "ft", "yd", "mi", "unit")
    for power, word in ((2, "square"), (3, "cubic"))
    for spelling in (f"{name}^{power}", f"{name}^{{{power}}}", f"{name}{power}", f"{word} {name}")
}
# Directly after a number, these letters more often make a decade ("1990s") or a product ("2n").
_NEEDS_SPACE = frozenset("shlvwnj")


class Quantity(NamedTuple):
    value: Fraction
    unit: str  # canonical if `is_known_unit`; otherwise the text after the number
    is_known_unit: bool  # also true if there is no unit
    is_fraction: bool  # written with a slash


def strip_markup(text: str) -> str:
    """Removes answer tags, a final full stop, and `\\boxed{}`, `$`, bold or quotes around the whole text."""
    text = (_ANSWER_BLOCK.findall(text) or [text])[-1].strip()
    for _ in range(_MAX_ENCLOSURES):
        if not (match := _ENCLOSURE.fullmatch(text.removesuffix("."))):
            break
        text = "".join(match.groups("")).strip()
    return text.removesuffix(".").rstrip() or text


def normalize_answer(text: str) -> str:
    """Removes markup and the differences in Unicode form, case and spacing."""
    text = _SUPERSCRIPTS.sub(r"^\g<0>", _VULGAR_FRACTION.sub(" ", _THIN_SEPARATOR.sub(",", text)))
    text = strip_markup(unicodedata.normalize("NFKC", text).translate(_PUNCTUATION))
    if "\\" in text or "{" in text:
        for pattern, replacement in _LATEX_REPLACEMENTS:
            text = pattern.sub(replacement, text)
    return " ".join(_MILLION_SUFFIX.sub(" million", text).casefold().split())


def parse_quantity(text: str, row_unit: str = "") -> Quantity | None:
    """Parses normalized text. `row_unit` is the unit that the data set states for this row, if any."""
    match = _QUANTITY.fullmatch(_NUMBER_WORDS.get(text, text)) if len(text) <= _MAX_QUANTITY_LENGTH else None
    if not match or (match["sign"] and match["inner_sign"]):
        return None
    value = Fraction(match["fraction"] or match["decimal"].replace(",", "")) + int(match["whole"] or 0)
    value *= _SCALES[match["scale"]] * (-1 if "-" in (match["sign"], match["inner_sign"]) else 1)
    suffix = match["suffix"].strip()
    is_known = match["suffix"] not in _NEEDS_SPACE and (suffix in _UNITS or suffix in ("", row_unit))
    unit = _UNITS.get(suffix, suffix) if is_known else suffix
    if match["currency"] and unit not in ("", match["currency"]):
        unit, is_known = f"{match['currency']} {unit}", False
    return Quantity(value, unit or match["currency"], is_known, bool(match["fraction"]))
