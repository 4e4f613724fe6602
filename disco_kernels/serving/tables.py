"""One rank's offset tables. Each setting in a batch gets a slot, and keeps it until another needs the room."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .hooks import Selection, hook
from .mix import Mix
from .sites import Shard, Site, by_site, layers_of, module_at


class Tables:
    """Hooks the model wherever a steering has an offset, and nowhere else.

    Args:
        offsets: For each name and space, ``[layers, heads, width]`` at weight 1.
        requests, tokens: The most in one step.
        graphs: Whether vLLM may record CUDA graphs.

    Attributes:
        layout: All that a compiled model depends on, as text.
    """

    def __init__(
        self,
        model: nn.Module,
        offsets: Mapping[str, Mapping[str, Tensor]],
        shard: Shard,
        requests: int,
        tokens: int,
        device: torch.device,
        graphs: bool,
    ) -> None:
        layers = layers_of(model)
        found = {name: by_site(layers[min(layers)], each, shard) for name, each in offsets.items()}
        self._tokens = torch.arange(tokens, dtype=torch.int32, device=device)
        on_gpu = device.type == "cuda"
        self.selection = Selection(torch.full_like(self._tokens, -1), "auto" if on_gpu else "torch", on_gpu and graphs)
        self._tables: dict[Site, Tensor] = {}  # [steered layers, slots, 1, columns]
        self._units: dict[Site, dict[str, Tensor]] = {}  # each steering's entry at weight 1
        self._slots: dict[Mix, int] = {}  # the least recently used first
        self._capacity, self.layout = requests, f"{requests} slots, {tokens} tokens"
        for site in sorted({site for each in found.values() for site in each}):
            units = {name: each[site] for name, each in found.items() if site in each}
            if steered := [index for index in layers if any(each[index].any() for each in units.values())]:
                columns = next(iter(units.values())).shape[1]
                self._units[site] = {name: each[steered, None].to(device) for name, each in units.items()}
                self._tables[site] = torch.zeros(len(steered), requests, 1, columns, dtype=torch.float32, device=device)
                self.layout += f"; {tuple(site)} in {steered}"
                for index, table in zip(steered, self._tables[site], strict=True):
                    hook(module_at(layers[index], site, columns), site, table, self.selection)

    def select(self, mixes: Sequence[Mix], query_start_loc: Tensor) -> None:
        """Gives each request's tokens its mix. They run from its entry of ``query_start_loc`` up to the next.

        It never waits for the GPU, where the previous step may still be running.
        """
        selection, wanted = self.selection, dict.fromkeys(filter(None, mixes))
        if not wanted and selection.is_idle:
            return
        self._make_room(wanted)
        slots = [*(self._slots.get(mix, -1) for mix in mixes), -1]  # the last is for padding
        by_request = torch.tensor(slots, dtype=torch.int32, device="cpu", pin_memory=self._tokens.is_cuda)
        owners = torch.searchsorted(query_start_loc[1 : len(mixes) + 1], self._tokens, right=True)
        torch.index_select(by_request.to(self._tokens.device, non_blocking=True), 0, owners, out=selection.slots)
        selection.is_idle = not wanted

    def _make_room(self, wanted: Mapping[Mix, None]) -> None:
        slots = self._slots
        for mix in wanted.keys() & slots.keys():
            slots[mix] = slots.pop(mix)
        for mix in wanted.keys() - slots.keys():
            slots[mix] = len(slots) if len(slots) < self._capacity else slots.pop(next(iter(slots)))
            for site, table in self._tables.items():
                entry, units = table[:, slots[mix]].zero_(), self._units[site]
                for name, weight in mix:
                    if name in units:
                        entry.add_(units[name], alpha=weight)
