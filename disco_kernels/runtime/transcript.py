"""The tokens of every row, chosen and kept on the device so that the host need not wait for them."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from ..compat import pad_token
from .memory import upload
from .request import Request
from .stopping import eos_check


class Transcript:
    """Chooses and keeps the tokens of rows that begin and end at any step. ``Lockstep`` has the same methods."""

    def __init__(self, request: Request, device: torch.device) -> None:
        assert request.row_processors is not None
        self._request, self._device, self._processors = request, device, request.row_processors
        prompts = request.input_ids.to(device, torch.int64)
        self._width = prompts.shape[1]
        # Unwritten places repeat a token of the prompt, which a repetition penalty counts once anyway.
        self._tokens = torch.cat([prompts, prompts[:, -1:].expand(-1, request.max_new_tokens)], dim=1).contiguous()
        self._not_finite = torch.zeros_like(self._tokens, dtype=torch.bool)  # tokens drawn from such probabilities
        self.made = np.zeros(len(prompts), dtype=np.int64)  # counts on past an EOS that the host has not yet seen
        self._eos_check = eos_check(request, device)
        self._in_step = False  # whether all rows began together
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._draws = 0
        self._states: deque[tuple[int, Tensor]] = deque(maxlen=16)  # the generator's, after the latest draws

    def select(self, active: np.ndarray) -> None:
        """Says which rows the scores belong to from now on."""
        self._in_step |= len(active) == len(self.made)
        self._active = active
        self._rows, self._places = upload(active, self._device), upload(self._next_places(active), self._device)

    def _next_places(self, rows: np.ndarray) -> np.ndarray:
        """Where those rows' next tokens go in the flattened token buffer."""
        return rows * self._tokens.shape[1] + self._width + self.made[rows]

    def extend(self, scores: Tensor) -> tuple[Tensor, list[int]]:
        """Chooses the selected rows' next tokens. Returns them, and the places among those rows of any to end."""
        made = self.made[self._active]
        for processor in self._processors:
            scores = processor(self._rows, self._tokens, made, scores)
        chosen = self._sample(scores) if self._request.config.do_sample else argmax(scores)
        self._tokens.view(-1).index_copy_(0, self._places, chosen)
        self._places.add_(1)
        self.made[self._active] = made + 1
        return chosen, self._eos_check(self._active, self._rows, chosen)

    def _sample(self, scores: Tensor) -> Tensor:
        """Samples with ``torch.multinomial``'s method and draws, so that a seed gives ``model.generate``'s text."""
        probabilities = scores.softmax(-1)
        self._not_finite.view(-1).index_copy_(0, self._places, probabilities[:, 0].isnan())
        noise = scores.new_empty(len(self.made) if self._in_step else len(scores), scores.shape[1]).exponential_()
        if self._in_step:
            self._draws += 1
            self._states.append((self._draws, self._generator.get_state()))
        return argmax(probabilities.div_(noise if len(noise) == len(scores) else noise[self._rows]))

    def last(self, rows: np.ndarray) -> Tensor:
        return self._tokens.view(-1)[upload(self._next_places(rows) - 1, self._device)]

    def columns(self, start: int, stop: int) -> Tensor:
        """Those new tokens of every row, on the host, with padding after a row's end."""
        written = torch.from_numpy(np.arange(start, stop) < self.made[:, None])
        span = slice(self._width + start, self._width + stop)
        if self._request.config.do_sample and (self._not_finite[:, span].cpu() & written).any():
            raise RuntimeError("the probabilities to sample from are not finite; a strength may be too large")
        pad = int(pad_token(self._request.config)) if not written.all() else 0
        return torch.where(written, self._tokens[:, span].cpu(), pad)

    def result(self) -> Tensor:
        is_eos = np.isin(self._tokens[:, self._width :].cpu().numpy(), self._request.eos)
        self.made = np.where(is_eos.any(1), np.minimum(is_eos.argmax(1) + 1, self.made), self.made)
        prompts, steps = self._request.input_ids, int(self.made.max())
        if steps < self._draws:  # steps ran on before the last EOS was seen; the next call should not feel that
            self._generator.set_state(dict(self._states)[steps])
        return torch.cat([prompts, self.columns(0, steps).to(prompts.device)], dim=1)


def argmax(scores: Tensor) -> Tensor:
    """Each row's argmax. On a CPU, NumPy's is vectorised where PyTorch's is not, and breaks ties the same way."""
    if scores.device.type == "cpu" and scores.dtype == torch.float32:
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)
