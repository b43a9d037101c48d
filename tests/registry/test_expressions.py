import pytest

from specloom.registry.language.expressions import ExpressionError, evaluate

KEYS = {"a": 7, "b": 2, "none": None, "kinds": ["full", "sliding"], "map.inner": 3, "text": "ab"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$a // $b + $a % $b * -1", 2),
        ("$b ** -1 + $a / $b", 4.0),
        ("$none or $a", 7),
        ("$none and $none + 1", None),
        ("wide if 1 < $b <= 2 and not $none else null", "wide"),
        ("$kinds[-1] == sliding", True),
        ("$a not in [1, $b]", True),
        ("max(len($kinds), ceil(sqrt($a)))", 3),
        ("$map.inner", 3),
    ],
)
def test_values(text, value):
    assert evaluate(text, KEYS.__getitem__) == value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__import__('os') or $a", "no function __import__"),
        ("$text.upper()", "no function"),
        ("[$a][0].__class__", "a dot may only follow"),
        ("[x for x in $kinds]", "not allowed"),
        ("(lambda: $a)", "not allowed"),
        ("(x := $a)", "not allowed"),
        ("f'{$a}'", "not allowed"),
        ("max(*$kinds)", "not allowed"),
        ("max($kinds, key=len)", "not allowed"),
        ("$a << 99", "not allowed"),
        ("$text * 999999999999", "not a number"),
        ("$a ** 9 ** 9", "range"),
        ("$a // 0", "divides by zero"),
        ("$kinds[2]", "no entry 2"),
        ("$a + b", r"write \$b"),
        ("$a +", "not a valid expression"),
        ("$a" + " + 1" * 200, "longer than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_all_else_is_refused(text, words):
    with pytest.raises(ExpressionError, match=words):
        evaluate(text, KEYS.__getitem__)
