"""The tokens of every row, chosen and kept on the device so that the host need not wait for them."""

from collections import deque

import torch
from torch import Tensor

from .request import Request


class Transcript:
    def __init__(self, request: Request, device: torch.device) -> None:
        self._request = request
        prompts = request.input_ids.to(device, torch.int64)
        self._width = prompts.shape[1]
        # Unwritten places repeat a token of the prompt, which a repetition penalty counts once anyway.
        self._tokens = torch.cat([prompts, prompts[:, -1:].expand(-1, request.max_new_tokens)], dim=1)
        self._made = torch.zeros(len(prompts), dtype=torch.int64, device=device)  # up to and with the EOS
        self.finished = torch.zeros(len(prompts), dtype=torch.bool, device=device)
        self._not_finite = torch.zeros((), dtype=torch.bool, device=device)
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._draws = 0
        self._states: deque[tuple[int, Tensor]] = deque(maxlen=16)  # the generator's, after the latest draws

    def extend(self, rows: Tensor, scores: Tensor, in_step: bool) -> Tensor:
        """Chooses and records the next token of ``rows``. ``in_step`` says that all rows began together."""
        request, made = self._request, self._made[rows]
        for processor in request.processors:
            scores = processor(rows, self._tokens, made, scores)
        chosen = self._sample(rows, scores, in_step) if request.sample else scores.argmax(-1)
        self._tokens[rows, made + self._width] = chosen  # for a finished row, into a place that is never shown
        if request.eos is None:
            self._made[rows] = made + 1
        else:
            finished = self.finished[rows]
            self._made[rows] = made + ~finished
            self.finished[rows] = finished | (chosen[:, None] == request.eos).any(1)
        return chosen

    def _sample(self, rows: Tensor, scores: Tensor, in_step: bool) -> Tensor:
        """The race that ``torch.multinomial`` runs, with its draws, so that a seed gives ``model.generate``'s text."""
        probabilities = scores.softmax(-1)
        self._not_finite |= (probabilities[:, 0].isnan() & ~self.finished[rows]).any()
        noise = scores.new_empty(len(self._made) if in_step else len(rows), scores.shape[1]).exponential_()
        if in_step:
            self._draws += 1
            self._states.append((self._draws, self._generator.get_state()))
        return (probabilities / (noise if len(noise) == len(rows) else noise[rows])).argmax(-1)

    def last(self, rows: Tensor) -> Tensor:
        return self._tokens[rows, self._made[rows] + (self._width - 1)]

    def columns(self, start: int, stop: int) -> Tensor:
        """Those new tokens of every row, with padding after a row's end."""
        if self._request.sample and self._not_finite:
            raise RuntimeError("the probabilities to sample from are not finite; a strength may be too large")
        written = torch.arange(start, stop, device=self._made.device) < self._made[:, None]
        return torch.where(written, self._tokens[:, self._width + start : self._width + stop], self._request.pad)

    def result(self) -> Tensor:
        prompts, steps = self._request.input_ids, int(self._made.max())
        if steps < self._draws:  # steps ran on before the last EOS was seen; the next call should not feel that
            self._generator.set_state(dict(self._states)[steps])
        return torch.cat([prompts, self.columns(0, steps).to(prompts.device)], dim=1)
