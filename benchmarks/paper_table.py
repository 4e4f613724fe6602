"""The paper's table 1, with ``learn`` beside its ten methods: ``python -m benchmarks.paper_table DATA``.

After a kill, the same command resumes at the batch that it had reached. Each finished row goes to the CSV file, from
which the page is written.
"""

import functools
import json
from pathlib import Path

import numpy as np
import transformers

import disco_kernels as dk
from benchmarks import paper_page, quality
from disco_kernels.cli.shared import load_model
from disco_kernels.files import write_atomically
from disco_kernels.runtime.identity import digest
from disco_kernels.tuning.drift import Drift
from disco_kernels.tuning.evaluation import interval
from disco_kernels.tuning.final_states import answer_length
from disco_kernels.tuning.learning.cpu import product_dtype
from disco_kernels.tuning.search.methods import PAPER_METHODS, spaces_of

_AT_ONCE = 32  # answers


def drift_with_interval(drift, steering):
    """Nats a token, and a bootstrap over the texts."""
    (nats,), lengths = np.array(drift.by_example([steering])), np.array(list(map(answer_length, drift.measured)))
    draws = np.random.default_rng(0).integers(len(nats), size=(2000, len(nats)))
    return [nats.sum() / lengths.sum(), *np.quantile(nats[draws].sum(1) / lengths[draws].sum(1), [0.025, 0.975])]


def classifier_for(options, device):
    classifier = transformers.pipeline(
        "zero-shot-classification", options.classifier, device=device, dtype=options.dtype
    )
    # PyTorch's bfloat16 is many times slower than float32 on a CPU that has no instructions for it.
    classifier.model.to(product_dtype(classifier.model.get_input_embeddings().weight))
    return classifier


def shows_concept(classify, data_set, pair, answer):
    """1 if the answer entails the first statement more than the second. An empty answer shows nothing."""
    statements = list(paper_page.STATEMENTS.get(data_set, pair[1:]))
    return float(
        bool(answer)
        and classify(answer, statements, hypothesis_template="{}", batch_size=2)["labels"][0] == statements[0]
    )


class Column:
    """One data set's part of the table."""

    def __init__(self, options, model, tokenizer, data_set):
        self.options, self.subject, self.data_set = options, (model, tokenizer), data_set
        self.training, self.validation, self.test = parts = quality.splits(options, data_set)
        self.steps, self.drift = quality.Steps(options, data_set, parts), Drift(model, tokenizer)
        self.answered = self.test.sample(options.answers, options.seed)

    def name_of(self, method):
        """For its steps' files, with the option that only this method depends on."""
        variant = {"unsteered": "table", "learn": self.options.max_drift}.get(method, self.options.search)
        return f"{method}-{variant}"

    def steering(self, method):
        make = self._learn if method == "learn" else functools.partial(self._search, method)
        return None if method == "unsteered" else self.steps.steering(self.name_of(method), make)

    def _learn(self):
        own = {"max_drift": self.options.max_drift, "seed": self.options.seed}
        checkpoint = self.steps.folder / f"{self.name_of('learn')}.checkpoint"
        return dk.learn(*self.subject, self.training, validation=self.validation, checkpoint=checkpoint, **own)

    def _search(self, method):
        """One journal serves all the methods, so DISCO-QV finds the trials of q and v there."""
        options = {"validation": self.validation, "spaces": spaces_of(PAPER_METHODS)}
        estimated = self.steps.steering("all-spaces", lambda: dk.estimate(*self.subject, self.training, **options))
        effort = self.options.search
        return dk.search(
            *self.subject, estimated, self.validation, method=method, max_new_tokens=self.options.new_tokens,
            quick=effort == "quick", exhaustive=effort == "exhaustive", drift=False,
            journal=self.steps.folder / f"table-{effort}.jsonl",
        )  # fmt: skip

    def row(self, method, classify):
        if method in paper_page.REFERENCES:
            own = [getattr(pair, method) for pair in self.answered]
            steering, measures = None, {"labelled": _share(self._labels(method, classify, self.answered, own))}
        else:
            measures = self._measures(self.name_of(method), steering := self.steering(method), classify)
        strengths = {space: each for space, each in steering.strengths.items() if each} if steering else {}
        return {
            "data_set": self.data_set,
            "method": method,
            **{
                measure + end: value
                for measure in paper_page.COLUMNS
                for end, value in zip(("", "_low", "_high"), measures.get(measure, [None] * 3), strict=True)
            },
            "heads": json.dumps({space: int(steering.masks[space].sum()) for space in strengths}),
            "strengths": json.dumps(strengths),
            **quality.settings(self.options),
            **quality.sizes(self.options, [self.training, self.validation, self.test]),
            **{key: getattr(self.options, key) for key in ("search", "max_drift", "classifier")},
        }

    def _measures(self, name, steering, classify):
        value, flags, labels = self.steps.value, [], []
        bench = dk.Bench(*self.subject, [steering and steering.only(*steering.strengths)], self.options.new_tokens)
        scores = value(f"{name}-scores", lambda: dk.Preference()(bench, self.test)[0])
        for first in range(0, len(self.answered), _AT_ONCE):
            pairs = self.answered[first : first + _AT_ONCE]
            found = value(f"{name}-answers-{first}", functools.partial(self._answers, bench, pairs))
            labels += self._labels(f"{name}-{first}", classify, pairs, found["answers"])
            flags += found["degraded"]
        measures = {"score": _share(scores), "labelled": _share(labels)}
        if steering is None:  # the other two are measured against it
            return measures
        drift = value(f"{name}-drift", lambda: drift_with_interval(self.drift, *bench.candidates))
        return measures | {"drift": drift, "degradation": _share(flags)}

    def _answers(self, bench, pairs):
        (answers,), (degraded,) = bench.answers([pair.prompt for pair in pairs]), dk.Disfluency()(bench, pairs)
        return {"answers": answers, "degraded": degraded}

    def _labels(self, name, classify, pairs, answers):
        return self.steps.value(
            f"{name}-labels-{digest([self.options.classifier, paper_page.STATEMENTS.get(self.data_set)])}",
            lambda: [shows_concept(classify(), self.data_set, *each) for each in zip(pairs, answers, strict=True)],
        )


def _share(grades):
    graded = [grade for grade in grades if grade is not None]
    return [sum(graded) / len(graded) if graded else None, *interval(graded)]


def main(arguments=None):
    parser = quality.parser_for(__doc__, "paper_table.csv")
    add = parser.add_argument
    add("--data-sets", nargs="+", choices=paper_page.DATA_SETS, default=paper_page.DATA_SETS)
    add("--methods", nargs="+", choices=paper_page.METHODS, default=paper_page.METHODS)
    add("--search", choices=["quick", "default", "exhaustive"], default="default")
    add("--max-drift", type=float, default=0.25, help="for learn")
    add("--classifier", default="facebook/bart-large-mnli")
    add("--page", type=Path, default=paper_page.PAGE)
    options = parser.parse_args(arguments)
    model, tokenizer = load_model(options)
    classify = functools.cache(lambda: classifier_for(options, model.device))
    for data_set in options.data_sets:
        column = Column(options, model, tokenizer, data_set)
        for method in options.methods:
            row = column.row(method, classify) | quality.machine(options)
            quality.record(options.results, row, "data_set", "method", "search", "classifier")
            write_atomically(options.page, paper_page.page(quality.recorded(options.results)).encode())
            print(f"{data_set}, {method}: score {row['score']}, model-labelled {row['labelled']}", flush=True)


if __name__ == "__main__":
    main()
