from html.parser import HTMLParser

import pytest
import torch

import disco_kernels as dk
from disco_kernels.report.tokens import labeller, visible
from tests.support import padded, tiny_model, tiny_tokenizer

HOSTILE = ["<script>alert(1)</script>", "<start_of_turn>", '"onmouseover="x', "{{7*7}}", "&amp;"]


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_tokens_stay_text():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(HOSTILE)
    ids = tokenizer.convert_tokens_to_ids(HOSTILE)
    reading = dk.LogitLens(tiny_model()).read(ids, top_k=97)
    page = dk.lens_page(tokenizer, {HOSTILE[0]: reading}, title=HOSTILE[0], tables=[(HOSTILE[0], [HOSTILE, HOSTILE])])
    parsed = Parsed(page.html)
    assert set(HOSTILE) <= set(parsed.texts) and not {"script", "start_of_turn"} & {tag for tag, _ in parsed.tags}
    tips = [attributes for _, attributes in parsed.tags if "data-tip" in attributes]
    assert len(tips) == 15 and all(set(tip) == {"tabindex", "style", "data-tip"} for tip in tips)
    assert all(token in tips[0]["data-tip"] for token in HOSTILE)
    ((tag, frame),) = Parsed(page._repr_html_()).tags
    assert tag == "iframe" and frame["srcdoc"] == page.html and "sandbox" in frame


def test_cells_show_the_reading_without_its_padding():
    tokenizer, reading = tiny_tokenizer(), dk.LogitLens(tiny_model()).read(**padded([2, 4]))
    tips = [
        a["data-tip"] for _, a in Parsed(dk.lens_page(tokenizer, reading, measure="kl").html).tags if "data-tip" in a
    ]
    token, share = reading.top_tokens[1, 0, 3, 0], reading.top_probabilities[1, 0, 3, 0]
    assert len(tips) == 3 * 6 and tips[3].startswith(f"{share:6.1%} {labeller(tokenizer)(int(token))}\n")
    assert "prompt 2" in dk.lens_page(tokenizer, reading).html


def test_control_characters_are_spelled_out():
    assert visible("\x1b[2J a\n\u202e") == "\\x1b[2J\N{OPEN BOX}a\\n\\u202e"


def test_a_page_has_a_limit():
    reading = dk.LogitLens(tiny_model()).read([1])
    huge = type(reading)(**vars(reading) | {"mask": torch.ones(1, 200_000, dtype=torch.bool)})
    with pytest.raises(ValueError, match="at most 500,000"):
        dk.lens_page(tiny_tokenizer(), huge)
