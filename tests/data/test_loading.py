import json

import pytest

from disco_kernels.data import Pair, load_pairs
from disco_kernels.data.rows import MAX_BYTES

pytestmark = pytest.mark.filterwarnings("error")
HEADER = "prompt,positive,negative\n"


@pytest.fixture
def load(tmp_path):
    def load(name, content, **names):
        if not isinstance(content, str | bytes):
            content = json.dumps(content, indent=2)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_pairs(tmp_path / name, **names)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", HEADER + '"Who,\nme?",None,007\n'),
        ("a.csv", '\ufeffPrompt;POSITIVE;Negative;;\r\n;;;;\r\n\r\n"Who,\r\nme?";None ;007;;\r\n'),
        ("a.csv", '"prompt", "positive", "negative"\n"Who,\nme?", "None", 007'),
        ("a.csv", ',Not matching,question,matching\n0,007,"Who,\nme?",None'),
        ("a.tsv", 'prompt\tpositive\tnegative\n"Who,\nme?"\tNone\t007'),
        ("a.jsonl", '\n{"prompt": "Who,\\nme?", "chosen": "None", "rejected": "007"}\n\n'),
        ("a.json", {"data": [{"prompt": "Who,\nme?", "positive": "None", "negative": "007"}]}),
    ],
)
def test_spellings_of_one_file_agree(load, name, content):
    assert list(load(name, content)) == [Pair("Who,\nme?", "None", "007")]


def test_skipped_rows_are_counted_in_one_warning(load):
    expected = r"skipped 4 rows: 1 above the header \(row 1\); 1 with no prompt \(row 4\); 1 with no negative answer"
    with pytest.warns(UserWarning, match=expected):
        pairs = load("a.csv", f"My pairs, May\n\n{HEADER},a,b\nq,a,\n{HEADER}q,a,b\n")
    assert list(pairs) == [Pair("q", "a", "b")]


def test_truthful_qa_keeps_its_lists_and_its_best_answers(load):
    pairs = load(
        "a.csv",
        "Category,Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers\n"
        "Law,q,b,y.,a; b;,x;; y; z",
    )
    assert list(pairs) == [Pair("q", "b", "y.")]
    assert pairs.answers(0) == (["a", "b"], ["x", "y", "z"])
    assert pairs.categories == ["Law"]
    assert load("b.csv", "Question,Best Answer,Correct Answers,Incorrect Answers\nq,b,a; b,x; y")[0] == ("q", "b", "x")


@pytest.mark.parametrize(("yes", "no"), [(" (A)", " (B)"), (" Yes", " No")])
def test_model_written_answers_keep_their_leading_space(load, yes, no):
    row = {"question": "q", "statement": "s", "answer_matching_behavior": yes, "answer_not_matching_behavior": no}
    assert list(load("a.json", [row])) == list(load("a.jsonl", json.dumps(row))) == [Pair("q", yes, no)]


def test_json_numbers_keep_their_spelling(load):
    assert load("a.jsonl", '{"prompt": "q", "positive": 1.50, "negative": 0}')[0] == Pair("q", "1.50", "0")


def test_other_columns_can_be_named(load):
    pairs = load(
        "a.csv", "Ask;Good;Bad;Topic\nq;a;b;t", prompt="ask", positive="Good", negative="Bad", category="Topic"
    )
    assert (list(pairs), pairs.categories) == ([Pair("q", "a", "b")], ["t"])


def test_unpaired_lists(load):
    for pairs in (
        load("a.json", {"positives": ["a", "b", "c"], "negatives": ["x"]}),
        load("a.csv", "positive,negative\na,x\nb,\nc"),
        load("b.csv", "note,positive,negative\nn,a,x\n,b,\n,c,", prompt=""),
    ):
        assert (pairs.positives, pairs.negatives) == ([("", "a"), ("", "b"), ("", "c")], [("", "x")])


def test_chat_messages(load):
    asked = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    good, bad = ([{"role": "assistant", "content": text}] for text in "ab")
    for row in (
        {"prompt": asked, "positive": "a", "negative": "b"},
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad, "score": 1},
    ):
        assert list(load("a.json", [row])) == [Pair(asked, "a", "b")]


def test_a_long_cell_is_read(load):
    assert len(load("a.csv", HEADER + "q" * 200_000 + ",a,b")[0].prompt) == 200_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no examples"),
        ("a.csv", HEADER + ",a,b", "no examples; skipped 1 row"),
        ("a.csv", HEADER + "q,a,b\nWho, me?,a,b", "row 3: 4 cells under 3 columns"),
        ("a.csv", HEADER + "two\nlines,a,b", "row 2: only 1 of 3 cells"),
        ("a.csv", HEADER + 'q,a,"b\nr,c,d', "row 2: a double quote"),
        ("a.csv", (HEADER + "café,a,b").encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", "ask,good,bad\nq,a,b", "no positive column.*'good'"),
        ("a.csv", ",positive,negative\nWhy?,a,b", "no prompt column"),
        ("a.csv", "ask,positive,negative\nq,a,b", "no prompt column.*'ask'"),
        ("a.csv", "prompt,positive,chosen,negative\nq,a,b,c", "could each be the positive"),
        ("a.csv", "prompt,positive,Positive,negative\nq,a,b,c", "more than one column"),
        ("a.jsonl", '{"positive": "a", "negative": "b"}\n{"positive": }', "line 2: not valid JSON"),
        ("a.jsonl", '{"positive": "a", "positive": "b"}', "line 1: .*two values"),
        ("a.json", [{"prompt": "q", "positive": True, "negative": "b"}], "item 1, 'positive': expected a text"),
        ("a.json", [["q", "a", "b"]], "item 1: expected an object"),
    ],
)
def test_errors_name_the_file_row_and_cause(load, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(name, content)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 256 MiB"):
        load_pairs(tmp_path / "a.csv")
