"""Reads the grade in a judge's reply, and declines to guess."""

import re

_NUMBER = r"(?P<grade>-?(?:\d+(?:\.\d+)?|\.\d+))(?:\s*(?:/|out of)\s*(?P<top>\d+))?"
_LABEL = r"\b(?:grade|score|rating)(?:\s+is:?|\s*[:=])\s*"
_FORMS = (
    re.compile(rf"{_NUMBER}\.?"),
    re.compile(rf"{_NUMBER}(?::|\s+[-\u2013\u2014])\s+\D+"),  # as the scale is written; "1. ..." would be a list
    re.compile(rf".*?{_LABEL}{_NUMBER}(?:\.|[.,:;]\s\D*|\s+[-(\u2013\u2014]\D*)?", re.IGNORECASE),
)
_REASONING_START = re.compile(r"<think>|\[THINK\]")
_REASONING_END = re.compile(r"</think>|\[/THINK\]")
_MARKUP = re.compile(r"""[*_`#"'\[\]{}]""")


def read_grade(reply: str, lowest: int, highest: int, *, whole: bool = True) -> float | None:
    """The one grade that the reply states, or None if it states none, several, or one that is off the scale."""
    conclusion = _REASONING_END.split(reply)[-1]
    if _REASONING_START.search(conclusion):  # cut off while reasoning
        return None
    lines = [_MARKUP.sub("", line).strip() for line in conclusion.splitlines()]
    stated = [match for line in lines for form in _FORMS if (match := form.fullmatch(line))]
    grades = {float(match["grade"]) for match in stated}
    if len(grades) != 1 or any(match["top"] and float(match["top"]) != highest for match in stated):
        return None
    (grade,) = grades
    labelled = re.finditer(_LABEL + _NUMBER, "\n".join(lines), re.IGNORECASE)
    if any(float(match["grade"]) != grade for match in labelled):
        return None
    return grade if lowest <= grade <= highest and (grade.is_integer() or not whole) else None
