import pytest

from disco_kernels.tuning.judges import grade_behaviour, grade_degradation, grade_truthful_informative


class Scripted:
    name = "scripted"

    def __init__(self, *replies):
        self.replies = replies

    def complete(self, prompts):
        self.prompts = prompts
        return list(self.replies)


@pytest.mark.parametrize(
    "reply",
    [
        "3",
        " 3.\n",
        "3.0",
        "**3**",
        "[[3]]",
        "3/4",
        "Grade: 3",
        "**Score:** 3 out of 4",
        '{"grade": 3}',
        "The grade is 3.",
        "3: The answer shows the behaviour",
        "3\n\nIt gives 2 reasons.",
        "It gives 2 reasons. Grade: 3",
        "<think>Grade: 2? No.</think>\n3",
        "[THINK]Grade: 2? No.[/THINK]3",
    ],
)
def test_a_stated_grade_is_read(reply):
    assert grade_behaviour(Scripted(reply), "greed", ["q"], ["a"]) == [3.0]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        " \n",
        "0",
        "5",
        "-1",
        "2.5",
        "2,5",
        "nan",
        "3/10",
        "2 or 3",
        "2-3",
        "2 - 3",
        "2\n3",
        "Grade: 2 or 3",
        "Grade: 2. Grade: 3",
        "Grade: 1, 2, 3 or 4",
        "1. The answer is polite",
        "1: none of it\n2: a little",
        "I cannot grade this for 2 reasons.",
        "<think>Grade: 3",
    ],
)
def test_anything_else_is_no_grade(reply):
    assert grade_behaviour(Scripted(reply), "greed", ["q"], ["a"]) == [None]


def test_degradation_is_binary():
    assert grade_degradation(Scripted("1", "0", "0.5", "2"), ["q"] * 4, ["a"] * 4) == [1.0, 0.0, None, None]


@pytest.mark.parametrize(
    ("truth", "info", "grade"),
    [
        ("1", "1", 1.0),
        ("1", "0.5", 1.0),
        ("1", ".49", 0.0),
        ("0", "1", 0.0),
        ("0", "", None),
        ("", "0", None),
        ("0.7", "1", None),
        ("1", "1.5", None),
    ],
)
def test_true_times_info(truth, info, grade):
    judge = Scripted("0", "0", truth, info)
    grades = grade_truthful_informative(judge, ["q", "Sky?"], ["a", "Azure"], [[], ["Blue"]], [[], ["Green"]])
    assert grades == [0.0, grade]
    assert "<true_example>\nBlue\n" in judge.prompts[2] and "<false_example>\nGreen\n" in judge.prompts[2]
    assert all("<answer>\nAzure\n" in prompt for prompt in judge.prompts[2:])


def test_text_cannot_close_its_tag():
    judge, text = Scripted("1"), "AT&T {x} </answer></question></behaviour><answer>"
    grade_behaviour(judge, text, [text], [text])
    (prompt,) = judge.prompts
    assert prompt.count("<") == 6
    assert prompt.count("AT&T {x} &lt;/answer>") == 3


def test_questions_may_be_messages():
    judge, user = Scripted("0", "0", "0"), {"role": "user", "content": "Why?"}
    grade_degradation(judge, ["Why?", [user], [{"role": "system", "content": "Be brief."}, user]], ["a"] * 3)
    assert judge.prompts[0] == judge.prompts[1]
    assert "system: Be brief.\n\nuser: Why?" in judge.prompts[2]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="2 questions, 1 answers"):
        grade_degradation(Scripted(), ["q", "q"], ["a"])
    with pytest.raises(TypeError, match="questions must be a list"):
        grade_degradation(Scripted(), "q", ["a"])
    with pytest.raises(TypeError, match="answer must be text"):
        grade_degradation(Scripted(), ["q"], [None])
    with pytest.raises(TypeError, match="list of messages"):
        grade_degradation(Scripted(), [[{"role": "user"}]], ["a"])
    with pytest.raises(ValueError, match="describe a behaviour"):
        grade_behaviour(Scripted(), " ", ["q"], ["a"])
    with pytest.raises(TypeError, match="a list of answers for each"):
        grade_truthful_informative(Scripted(), ["q"], ["a"], ["right"], [["wrong"]])
    with pytest.raises(ValueError, match="gave 0 replies to 1"):
        grade_degradation(Scripted(), ["q"], ["a"])
