"""The benchmark's inputs, and the check of its results."""

from collections.abc import Iterator

import torch

_PERIOD = 262_139
"""A prime, so that no packet, block or chunk that lands in the wrong place still fits."""
_POWERS = 5


class Values:
    """Inputs that differ by rank, element and iteration, and their sum in float64.

    They repeat one random stretch under changing powers of two, so that checking a large tensor
    takes neither much memory nor much time.
    """

    def __init__(
        self, rank: int, world: int, unit: float = 2.0**-24, block: int = 0, root: int | None = None
    ) -> None:
        """`unit` is the most by which a value is rounded, if those of its `block` are below 1.

        With a `root`, the result is that rank's input.
        """
        self._block, self._own = block, _stretch(rank)
        terms = range(world) if root is None else [root]
        self._sum = sum((_stretch(each).double() for each in terms), torch.zeros(()))
        # The worst case of adding `world` values below 1, in any order.
        self._tolerance = world * world * unit

    def fill(self, tensor: torch.Tensor, iteration: int) -> None:
        """Write this rank's input."""
        for _, place, part, factor in _parts(tensor, iteration, 0):
            torch.mul(self._own[place], factor, out=part)

    def mistake(self, tensor: torch.Tensor, iteration: int, first: int = 0) -> str | None:
        """Describe the first wrong element of a stretch of the result that begins at `first`."""
        for offset, place, part, factor in _parts(tensor, iteration, first):
            expected = self._sum[place] * factor
            limits = torch.full((place.stop,), self._tolerance * abs(factor))
            # At a stretch's ends, a block also holds values of the next one's magnitude.
            for end in slice(self._block), slice(_PERIOD - self._block, None):
                limits[end] = self._tolerance * 2 ** (_POWERS - 1)
            if not (close := (part - expected).abs() <= limits[place]).all():
                at = int((~close).nonzero()[0])
                return f"element {offset + at} is {float(part[at])!r}, not {float(expected[at])!r}"
        return None


def _stretch(rank: int) -> torch.Tensor:
    return torch.rand(_PERIOD, generator=torch.Generator().manual_seed(rank)) * 2 - 1


def _parts(
    tensor: torch.Tensor, iteration: int, first: int
) -> Iterator[tuple[int, slice, torch.Tensor, float]]:
    """Each part's place in the whole and in the stretch, its values, and its factor."""
    offset, end = first, first + len(tensor)
    while offset < end:
        index, start = divmod(offset, _PERIOD)
        part = tensor[offset - first :][: _PERIOD - start]
        yield (
            offset,
            slice(start, start + len(part)),
            part,
            (-2.0) ** ((iteration + index) % _POWERS),
        )
        offset += len(part)
